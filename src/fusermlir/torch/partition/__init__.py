"""Decides which ops are fused, and cuts a graph into regions and the ops of torch between."""
