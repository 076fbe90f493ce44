"""`FusionDefinition` and its ops: nvFuser's Python API, building the tensor dialect."""
