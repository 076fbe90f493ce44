"""The exceptions that users see."""


class FusionError(RuntimeError):
    """A fusion, its arguments or its schedule is wrong, or it cannot run on this machine."""


class ScheduleRefused(FusionError):
    """A schedule is illegal, or cannot be expressed."""


class SettingError(FusionError):
    """A setting, such as `passes`, has a value with which nothing can be compiled."""
