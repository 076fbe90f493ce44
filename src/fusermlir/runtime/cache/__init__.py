"""What is kept from one call to the next, in memory and on disk."""
