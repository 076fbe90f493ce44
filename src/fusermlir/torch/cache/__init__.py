"""Whole graphs on disk, so that a later process traces and partitions nothing."""
