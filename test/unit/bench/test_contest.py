"""A contest records each contender's figures or its failure, and stops when it is told to."""

import fcntl
import os
import time

import pytest
import torch

from bench import contest, timing
from bench.checking import check
from bench.contest import Contest, Turns
from bench.measuring import OURS
from bench.workloads import Workload


class HostStopwatch(timing.Stopwatch):
    """Everything takes 4 µs, in which a copy moves 1024 bytes."""

    def __init__(self):
        self.copy_rate = 256

    def time(self, work):
        work()
        return 4

    def describe(self):
        return "a host"


def doubling(name):
    return Workload(name, "", lambda x: x * 2, lambda randn: [randn(64, dtype=torch.float32)])


def dying(name):
    os._exit(1)


def hanging(name):
    time.sleep(1000)


@pytest.fixture
def lock(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSERMLIR_SIMULATE", "1")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(contest, "extra_memory", lambda work: 0)
    monkeypatch.setattr(contest, "_stopwatch", HostStopwatch)
    (tmp_path / "lock").touch()
    return str(tmp_path / "lock")


def race(lock, check):
    return Contest([], doubling, check, (OURS, "eager"), device="cpu").race("twice", Turns(lock))


def test_each_contender_is_timed_against_the_floor(lock):
    name, row, machine = race(lock, check)
    assert (name, machine) == ("twice", "a host")
    assert [(x.share, x.error, x.left_to_torch) for x in row.values()] == [(0.5, None, [])] * 2


def test_a_wrong_result_is_recorded_and_still_timed(lock):
    def check_spoiled(workload, inputs, run):
        check(workload, inputs, lambda inputs: [x + 1 for x in run(inputs)])

    row = race(lock, check_spoiled).row
    assert "64 of 64 elements are wrong" in row[OURS].error
    assert (row[OURS].share, row["eager"].error) == (0.5, None)


def test_only_one_has_the_turn(lock):
    with open(lock) as other:
        with Turns(lock).take(), pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_worker_that_dies_counts_against_us():
    ((name, row, _),) = Contest(["fatal"], dying, check).results(workers=1)
    assert (name, row[OURS].error) == ("fatal", "its worker was lost: the process died")


def test_a_time_limit_ends_work_that_is_under_way():
    with pytest.raises(TimeoutError):
        list(Contest(["endless"], hanging, check).results(workers=1, seconds=0.2))
