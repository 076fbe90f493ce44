"""What the schedulers share: editing a schedule, and reading the structure of a kernel."""
