"""Hand schedules: nvFuser's scheduling calls, checked as they are made and written as IR."""
