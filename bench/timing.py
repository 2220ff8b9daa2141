"""The one way in which every contender is timed."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tests.harness.reference import Values

# Long enough to hide a wait for the device, and short enough for a second to hold many.
_BATCH_SECONDS = 0.02
_MIN_BATCHES = 6


@dataclass(frozen=True)
class Output:
    parts: Sequence[Values]  # Of the first turn's result: flat, and in any type.
    device_bytes: int | None = None  # For weights, inputs and scratch space.

    @classmethod
    def of(
        cls, result: Values, parts: Sequence[slice], device_bytes: int | None = None
    ) -> "Output":
        flat = result.reshape(-1)
        return cls([flat[part] for part in parts], device_bytes)


@dataclass(frozen=True)
class Runner:
    """A workload that is ready to run on one contender."""

    run: Callable[[int], float]  # Makes at least so many calls, and returns the seconds per call.
    output: Callable[[Sequence[slice]], Output]
    method: str | None = None  # How it computes, if it had a choice.


def stopwatch(
    call: Callable[[], object], count: int, wait: Callable[[], None] | None = None
) -> float:
    """The mean seconds of `count` calls, including a `wait` for the last to finish."""
    start = time.perf_counter()
    for _ in range(count):
        call()
    if wait:
        wait()
    return (time.perf_counter() - start) / count


def sustained_seconds(runner: Runner, turns: int, duration: float) -> float:
    """Seconds per call: the median over the second half of a load that lasts `duration` or more.

    A GPU lowers its clock under load, so that a short burst would flatter.
    """
    seconds = runner.run(turns)  # A warm-up, in which weights are loaded and workspaces grow.
    samples: list[float] = []
    end = time.perf_counter() + duration
    while len(samples) < _MIN_BATCHES or time.perf_counter() < end:
        seconds = runner.run(math.ceil(_BATCH_SECONDS / seconds))
        samples.append(seconds)
    return statistics.median(samples[len(samples) // 2 :])
