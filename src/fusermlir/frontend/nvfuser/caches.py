"""Caches through which definitions that are written alike share compiled code."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

from fusermlir.errors import FusionError
from fusermlir.forking import Lock
from fusermlir.frontend.base import Definition
from fusermlir.frontend.nvfuser.methods import Fusion, FusionExecutorCache


class LRUCache:
    """Holds the `max_fusions` most recently used: `fd.fec = cache.cache_compile(fd.fusion)`."""

    def __init__(self, max_fusions: int = 16384) -> None:
        if max_fusions < 1:
            raise FusionError(f"max_fusions must be positive, got {max_fusions}")
        self._capacity = max_fusions
        self._entries: OrderedDict[Hashable, FusionExecutorCache] = OrderedDict()
        self._lookups = self._hits = 0
        self._lock = Lock()

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        definition = fusion._definition
        key = (definition._name, repr(definition), definition._settings)
        with self._lock:
            self._lookups += 1
            self._hits += key in self._entries
            if key not in self._entries:
                definition._complete()
                twin = definition._twin()
                twin._is_scheduled = False  # others share the twin, and they have not this schedule
                twin._use(twin._executor or Definition._new_executor(twin))
                self._entries[key] = FusionExecutorCache(twin.fusion)
            self._entries.move_to_end(key)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
            return self._entries[key]

    def num_fusions(self) -> int:
        return len(self._entries)

    def stats(self) -> str:
        return (
            f"Max Fusions Allowed: {self._capacity}\nTotal Fusions in Cache: {len(self._entries)}\n"
            f"Cache Lookups: {self._lookups}\nCache Hits: {self._hits}\n"
        )


class LruFusionCache(LRUCache):
    """Decorates a function that returns a definition, so that equal ones share compiled code."""

    def __call__(self, define: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(define)
        def cached(*args: Any, **kwargs: Any) -> Any:
            definition = define(*args, **kwargs)
            definition.fec = self.cache_compile(definition.fusion)
            return definition

        vars(cached).update(stats=self.stats, num_fusions=self.num_fusions)
        return cached


class FusionCache(LRUCache):
    """The one cache that every definition goes through, from the first call of `get` on."""

    current: ClassVar[FusionCache | None] = None

    @classmethod
    def get(cls, max_fusions: int = 16384, *_: object, **__: object) -> FusionCache:
        if FusionCache.current is None:
            FusionCache.current = cls(max_fusions)
        return FusionCache.current

    @classmethod
    def reset(cls, *_: object, **__: object) -> None:
        if (cache := FusionCache.current) is not None:
            with cache._lock:
                cache._entries.clear()
                cache._lookups = cache._hits = 0
