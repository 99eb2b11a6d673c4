"""Times a configuration's launches on the device, one by one."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from devmem.driver import Dispatch
from devmem.graph.launch import Launch
from devmem.graph.running.configuration import Configuration
from devmem.graph.running.recordings import discard
from devmem.region import Region


class Times(NamedTuple):
    """The least seconds that each took, in any repeat."""

    launches: dict[Launch, float]
    whole: float


def time_launches(
    configuration: Configuration, inputs: Sequence[Region] | None, repeats: int
) -> Times:
    """It runs on copies of the inputs, which kernels may write to. Without inputs, on zeros."""
    executable = configuration.prepare()
    device, slots = executable.device, configuration.schedule.inputs
    if not executable.steps:
        return Times({}, 0.0)
    with configuration.acquired(), device.connection as driver, ExitStack() as cleanup:
        given = [device.allocate(slot.nbytes, name=slot.name) for slot in slots + executable.owned]
        dispatches = executable.dispatches(given)
        by_launch: dict[Launch, list[Dispatch]] = {}
        for step, dispatch in zip(executable.steps, dispatches, strict=True):
            by_launch.setdefault(step.launch, []).append(dispatch)

        def least(parts: Sequence[list[Dispatch]]) -> list[float]:
            recordings = [driver.record(part) for part in parts]
            for recording in recordings:
                cleanup.callback(discard, device.connection, recording)
            best = [math.inf] * len(parts)
            for _ in range(1 + repeats):  # drivers finish building at the first launch
                _reset(given[: len(slots)], inputs)
                device.synchronize()
                for k, recording in enumerate(recordings):
                    start = time.perf_counter()
                    driver.replay(0, recording)
                    driver.wait(driver.signal(0))
                    best[k] = min(best[k], time.perf_counter() - start)
            return best

        each = least([*by_launch.values()])
        return Times(dict(zip(by_launch, each, strict=True)), *least([dispatches]))


def _reset(copies: Sequence[Region], inputs: Sequence[Region] | None) -> None:
    for k, copy in enumerate(copies):
        if inputs is None:
            copy.write(np.zeros(copy.nbytes, np.uint8))
        else:
            copy.copy_from(inputs[k].subregion(0, copy.nbytes))
