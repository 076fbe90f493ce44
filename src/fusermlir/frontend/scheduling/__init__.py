"""Hand schedules: nvFuser's scheduling calls, checked as they are made and kept as a plan."""
