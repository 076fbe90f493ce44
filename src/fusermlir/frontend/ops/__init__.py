"""`fd.ops`. Each file holds one family."""

from fusermlir.frontend.ops.factories import FactoryOps
from fusermlir.frontend.ops.indexing import IndexingOps
from fusermlir.frontend.ops.layers import LayerOps
from fusermlir.frontend.ops.library import LibraryOps
from fusermlir.frontend.ops.plugins import PluginOps
from fusermlir.frontend.ops.random import RandomOps
from fusermlir.frontend.ops.resizes import ResizeOps


class Operators(ResizeOps, IndexingOps, FactoryOps, RandomOps, LayerOps, LibraryOps, PluginOps):
    """The ops of one fusion. Each also takes `name=`, which names its result in IR and CUDA."""
