"""What a matrix product would cost: on our tiles, in a library, and with the work after it."""
