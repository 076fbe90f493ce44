"""What exists only for nvFuser's sake: its other spellings, getters, caches and module names.

Nothing here builds IR. Each piece translates into a call of the core front end.
"""
