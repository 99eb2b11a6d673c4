"""Time several contenders under the same conditions.

timeit and pyperf would drop the results that we check, and cannot alternate between contenders.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Run = Callable[[], Any]
Check = Callable[[Any], None]

_WARM_UP_CALLS = 3  # tinygrad's JIT replays from the third call on
_ROUNDS = 5
_SHORTEST_SAMPLE = 200e-6  # Quicker calls are timed in batches, to hide the clock's own cost.
_IDLE_PROBE = 0.01
_LONGEST_IDLE_WAIT = 1.0


class WrongResult(Exception):
    """A contender's result differs from the reference."""


@dataclass
class Timing:
    """Seconds per call, one entry for each sample, or why there are none."""

    samples: list[float] = field(default_factory=list)
    problem: str | None = None


def close_to(expected: ArrayLike, tolerance: float) -> Check:
    """Accept arrays or tensors whose elements are all within `tolerance` of `expected`."""
    reference = np.asarray(expected, np.float64)

    def check(result: Any) -> None:
        download = getattr(result, "numpy", None) or getattr(result, "get", None)
        actual = np.asarray(download() if download else result)
        if actual.shape != reference.shape:
            raise WrongResult(f"shape {actual.shape} instead of {reference.shape}")
        error = np.abs(actual - reference).max(initial=0)
        if not error <= tolerance:  # also refuses NaN
            raise WrongResult(f"off by {error:.3g}, more than {tolerance:g}")

    return check


def repeated(call: Run, count: int, wait: Callable[[], None] = lambda: None) -> Run:
    """Make `count` calls and wait once. Give the last result."""

    def run() -> Any:
        for _ in range(count):
            result = call()
        wait()
        return result

    return run


def race(runs: Mapping[str, Run], check: Check | None, seconds: float) -> dict[str, Timing]:
    """Time each run for about `seconds`, in turns, so that noise falls on all alike."""
    batches = {name: _warm_up(run) for name, run in runs.items()}
    timings = {name: Timing() for name in runs}
    for _ in range(_ROUNDS):
        for name, timing in timings.items():
            if timing.problem:
                continue
            wait_until_idle()
            samples, result = _take_turn(runs[name], batches[name], seconds / _ROUNDS)
            timing.samples += samples
            try:
                if check:
                    check(result)
            except WrongResult as error:
                timings[name] = Timing(problem=f"wrong result: {error}")
    return timings


def _warm_up(run: Run) -> int:
    """Give the number of calls that make one sample."""
    quickest = min(_sample(run, 1)[0] for _ in range(_WARM_UP_CALLS))
    return math.ceil(_SHORTEST_SAMPLE / max(quickest, 1e-7))


def _sample(run: Run, calls: int) -> tuple[float, Any]:
    start = time.perf_counter()
    for _ in range(calls - 1):
        run()
    result = run()
    return (time.perf_counter() - start) / calls, result


def _take_turn(run: Run, batch: int, seconds: float) -> tuple[list[float], Any]:
    deadline = time.perf_counter() + seconds
    samples = []
    while True:
        sample, result = _sample(run, batch)
        samples.append(sample)
        if time.perf_counter() >= deadline:
            return samples, result
        del result  # Holding it would make the next call find fresh memory.


def wait_until_idle() -> None:
    """Let the last contender's worker threads stop spinning, so they steal no core."""
    deadline = time.perf_counter() + _LONGEST_IDLE_WAIT
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(_IDLE_PROBE)
        if time.process_time() - before < _IDLE_PROBE / 10:
            return
