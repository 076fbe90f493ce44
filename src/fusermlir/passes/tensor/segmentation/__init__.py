"""How `segment` groups a fusion into kernels, and lays out what passes between them."""
