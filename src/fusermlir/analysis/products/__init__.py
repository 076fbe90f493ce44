"""What a matrix product would cost: on our tiles, in a library, and with the work after it."""

# What the settings `products` and `attention` take, the default first.
MAKERS = ("auto", "generate", "library")
