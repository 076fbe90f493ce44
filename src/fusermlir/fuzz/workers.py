"""Tries seeds in worker processes, so that a crash or a lost GPU costs only one."""

import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
# Gives a seed's outcome, and whether its process can go on. It must pickle.
Task = Callable[[int], tuple[T, bool]]


class Lost(NamedTuple):
    """In place of the outcome of a seed whose worker never answered."""

    complaint: str


def in_workers(
    task: Task[T], seeds: Iterable[int], jobs: int, patience: float
) -> Iterator[tuple[int, T | Lost]]:
    """`patience` is the seconds that one seed may take."""
    remaining = iter(seeds)
    idle: list[_Worker[T]] = []
    busy: list[_Worker[T]] = []
    try:
        while True:
            for seed in itertools.islice(remaining, jobs - len(busy)):
                busy.append(idle.pop() if idle else _Worker(task, patience))
                busy[-1].begin(seed)
            if not busy:
                return
            ready = wait([worker.pipe for worker in busy], timeout=1)
            for worker in [w for w in busy if w.pipe in ready or time.monotonic() > w.deadline]:
                outcome, healthy = worker.collect()
                busy.remove(worker)
                if healthy:
                    idle.append(worker)
                else:
                    worker.stop()
                yield worker.seed, outcome
    finally:
        for worker in idle + busy:
            worker.stop()


def _serve(pipe: Connection, task: Task[T]) -> None:
    while True:
        pipe.send(task(pipe.recv()))


class _Worker(Generic[T]):
    def __init__(self, task: Task[T], patience: float) -> None:
        # A forked child could not use CUDA.
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._patience = patience
        self._process = context.Process(target=_serve, args=(theirs, task), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, seed: int) -> None:
        self.seed = seed
        self.deadline = time.monotonic() + self._patience
        self.pipe.send(seed)

    def collect(self) -> tuple[T | Lost, bool]:
        if not self.pipe.poll():
            return Lost(f"no answer within {self._patience:g} seconds"), False
        try:
            outcome, healthy = self.pipe.recv()
        except (EOFError, ConnectionError):
            return Lost("the process died"), False
        return outcome, healthy

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()
