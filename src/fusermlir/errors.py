"""The one exception that users see."""


class FusionError(RuntimeError):
    """A fusion, its arguments or its schedule is wrong, or it cannot run on this machine."""
