"""A GPU fusion compiler."""
