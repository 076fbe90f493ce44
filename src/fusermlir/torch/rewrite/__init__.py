"""Changes to a graph that keep its results, and make it cheaper or possible to fuse."""
