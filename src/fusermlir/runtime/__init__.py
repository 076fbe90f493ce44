"""From arrays to answers: specialisation, compiled programs, caches and launches."""

from fusermlir.runtime.executor import Executor
from fusermlir.runtime.launch.bound import prepare_all
from fusermlir.runtime.loading import load
from fusermlir.runtime.program import Kernel, Program

__all__ = ["Executor", "Kernel", "Program", "load", "prepare_all"]
