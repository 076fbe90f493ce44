"""`torch.compile(...).aot_compile`, which compiles for example inputs before the first call."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.aot_compile_types import SerializableCallable
from torch._functorch import config as aot_config

from fusermlir.errors import FusionError

_UNSAVED = "a function that fusermlir compiled ahead of time cannot be saved or loaded"


def is_ahead_of_time() -> bool:
    return bool(aot_config.force_autograd_cache)


class AheadOfTime(SerializableCallable):
    """The kind of result that `aot_compile` insists on."""

    def __init__(self, compile_graph: Callable[[], Callable[..., Any]]) -> None:
        # Torch's cache would take the compiled graphs for Inductor's.
        patch: Any = aot_config.patch
        with patch(force_autograd_cache=False, bundled_autograd_cache=False):
            self._run = compile_graph()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: Any) -> bytes:
        raise FusionError(_UNSAVED)

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Any:
        raise FusionError(_UNSAVED)
