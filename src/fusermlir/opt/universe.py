"""The `xdsl.universe` entry point, which gives stock `xdsl-opt` our dialects and passes."""

from collections.abc import Callable
from typing import TypeVar

from xdsl.dialects.builtin import Builtin
from xdsl.universe import Universe

from fusermlir.catalog import PIPELINE, whole_pipeline
from fusermlir.dialects import DIALECTS
from fusermlir.passes.convert_linalg_to_ftensor import ConvertLinalgToFtensor
from fusermlir.passes.registry import all_passes

T = TypeVar("T")


def _loaded(value: T) -> Callable[[], T]:
    return lambda: value


UNIVERSE = Universe(
    all_dialects={each.name: _loaded(each) for each in DIALECTS if each is not Builtin},
    all_passes={
        PIPELINE: whole_pipeline,
        ConvertLinalgToFtensor.name: _loaded(ConvertLinalgToFtensor),
        **{name: _loaded(kind) for name, kind in all_passes().items()},
    },
)
