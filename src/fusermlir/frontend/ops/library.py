"""Ops that the caller's array library runs."""

from fusermlir.frontend.ops.family import Family


class LibraryOps(Family):
    pass
