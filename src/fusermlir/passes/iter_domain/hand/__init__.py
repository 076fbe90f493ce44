"""The parts of `apply-hand-schedule`."""
