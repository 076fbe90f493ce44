"""Shares the ops out among processes, replaces those that die, and reports.

Every op gets one case before any with fused work gets more, so a deadline cuts only depth.
Workers are not forked, because loading the database starts CUDA.
"""

import argparse
import contextlib
import heapq
import multiprocessing
import os
import random
import re
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

_BATCHES = (1, 4, 8)  # cases in each round; the last repeats
_LISTED_FOR_AN_OP = 4  # faults in the file
_LISTED = 60  # ops in the summary


class Batch(NamedTuple):
    round: int
    turn: int  # the op's, in each round
    op: str
    numbers: range
    all_ours: bool = False


class Stage(NamedTuple):
    whose: str  # fault it is, if the process dies or hangs
    seconds: int  # that it may take


IN_EAGER, RUNNING = Stage("torch's", 100), Stage("ours", 100)
TRACING = Stage("ours", 250)  # `aot_eager` takes 100 s for eight dynamic `conv_transpose3d`


class Verdict(NamedTuple):
    whose: str  # "passed", "ours", "torch's" or "known"
    detail: str


class Outcome(NamedTuple):
    verdicts: list[Verdict]
    fused: bool = False
    all_ours: bool = False


def _work(pipe, device, seed):
    import torch

    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    from support.opinfo.cases import database
    from support.opinfo.trial import run_batch

    pipe.send(list(database()))
    with contextlib.suppress(EOFError):
        while True:
            batch = pipe.recv()
            try:
                pipe.send(run_batch(batch, device, seed, pipe.send))
            except Exception as error:
                if "CUDA error" in str(error):
                    return  # the context is ruined
                complaint = f"{batch.op}: the runner itself failed: {error!r:.300}"
                pipe.send(Outcome([Verdict("ours", complaint)]))


class _Worker:
    def __init__(self, options):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, options.device, options.seed))
        self.process.start()
        theirs.close()
        self.ready, self.batch, self.stage, self.since = False, None, IN_EAGER, time.monotonic()

    def give(self, batch):
        self.batch, self.since = batch, time.monotonic()
        self.pipe.send(batch)

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


class _Campaign:
    def __init__(self, options):
        self.options = options
        self.ops, self.waiting = None, []
        self.tried, self.fused = set(), set()
        self.counts, self.rounds, self.faults = Counter(), Counter(), {}

    def choose(self, names):
        self.ops = [name for name in names if re.search(self.options.ops, name)]
        if self.options.choose:
            draw = random.Random(self.options.seed)
            self.ops = draw.sample(self.ops, min(self.options.choose, len(self.ops)))
        self.ops.sort(key=lambda op: (op < self.options.start, op))
        self.waiting = [Batch(0, turn, op, range(_BATCHES[0])) for turn, op in enumerate(self.ops)]

    def record(self, batch, outcome):
        self.tried.add(batch.op)
        self.rounds[batch.round] += 1
        for whose, detail in outcome.verdicts:
            self.counts[whose] += 1
            if whose == "ours":
                self.faults.setdefault(batch.op, []).append(f"[{batch.round}] {detail}")
            if whose != "passed" and self.options.verbose:
                print(f"{whose}: {detail}", flush=True)
        if outcome.fused and not batch.round:
            self.fused.add(batch.op)
            batch = batch._replace(all_ours=outcome.all_ours)
        size = _BATCHES[min(batch.round + 1, len(_BATCHES) - 1)]
        numbers = range(batch.numbers.stop, self.options.samples)[:size]
        if numbers and batch.op in self.fused:
            heapq.heappush(self.waiting, batch._replace(round=batch.round + 1, numbers=numbers))

    def hear(self, worker):
        message = worker.pipe.recv()
        if isinstance(message, Stage):
            worker.stage, worker.since = message, time.monotonic()
        elif isinstance(message, Outcome):
            self.record(worker.batch, message)
            worker.batch = None
        else:
            worker.ready = True
            if self.ops is None:
                self.choose(message)

    def replace(self, worker, what):
        worker.stop()
        if not worker.ready:
            raise SystemExit("a worker could not start")
        if batch := worker.batch:
            detail = f"{batch.op}, cases {list(batch.numbers)}: the process {what}"
            self.record(batch, Outcome([Verdict(worker.stage.whose, detail)]))
        return _Worker(self.options)

    def run(self, workers):
        deadline = time.monotonic() + self.options.seconds
        while self.ops is None or self.waiting or any(worker.batch for worker in workers):
            if time.monotonic() > deadline:
                return
            heard = wait([worker.pipe for worker in workers], timeout=1)
            for at, worker in enumerate(workers):
                try:
                    if worker.pipe in heard:
                        self.hear(worker)
                    elif worker.batch and time.monotonic() - worker.since > worker.stage.seconds:
                        workers[at] = self.replace(worker, "hung")
                except (EOFError, ConnectionError):
                    workers[at] = self.replace(worker, "died")
            for worker in workers:
                if worker.ready and not worker.batch and self.waiting:
                    worker.give(heapq.heappop(self.waiting))

    def listing(self):
        for _, details in sorted(self.faults.items()):
            yield from details[:_LISTED_FOR_AN_OP]
            if more := len(details[_LISTED_FOR_AN_OP:]):
                yield f"  and {more} more"

    def summary(self):
        ops = self.ops or []
        if missed := sorted(set(ops) - self.tried):
            yield f"not reached: {' '.join(missed[:_LISTED])}"
        yield f"{len(self.tried)} of {len(ops)} ops, {len(self.fused)} with fused work"
        yield f"ops in each round: {' '.join(str(n) for _, n in sorted(self.rounds.items()))}"
        kinds = ("passed", "known", "torch's", "ours")
        counts = ", ".join(f"{self.counts[whose]} {whose}" for whose in kinds)
        yield f"{self.counts.total()} cases: {counts}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Check the torch backend on torch's op database.")
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cpu runs on the simulator")
    add("--jobs", type=int, default=os.cpu_count(), help="processes")
    add("--seconds", type=float, default=float("inf"), help="stop after this long")
    add("--samples", type=int, default=53, help="cases for each op that has fused work")
    add("--ops", default="", help="a regular expression to find in an op's name")
    add("--start", default="", help="each round begins at this name, and wraps around")
    add("--choose", type=int, help="try only this many ops, drawn by the seed")
    add("--seed", type=int, default=0)
    add("--verbose", action="store_true", help="print each difference, whoever's it is")
    add("--out", type=Path, help="a file for the faults and the summary")
    options = parser.parse_args(arguments)
    campaign = _Campaign(options)
    workers = [_Worker(options) for _ in range(options.jobs)]
    try:
        campaign.run(workers)
    finally:
        for worker in workers:
            worker.stop()
    if options.out:
        options.out.write_text("\n".join([*campaign.listing(), *campaign.summary(), ""]))
    firsts = [details[0][:180] for details in campaign.faults.values()]
    print(*firsts[:_LISTED], *campaign.summary(), sep="\n")
    return int(
        bool(campaign.faults) or not campaign.tried or len(campaign.tried) < len(campaign.ops)
    )
