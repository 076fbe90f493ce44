"""The one kind of cache in memory."""

from typing import Generic, TypeVar

from fusermlir.forking import Lock

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(Generic[K, V]):
    """Forgets its oldest entry when full. A hit keeps no books, so `get` is a dictionary's."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[K, V] = {}
        self._writing = Lock()
        self.get = self._entries.get

    def put(self, key: K, value: V) -> V:
        with self._writing:
            self._entries[key] = value
            if len(self._entries) > self._capacity:
                del self._entries[next(iter(self._entries))]
        return value

    def __len__(self) -> int:
        return len(self._entries)
