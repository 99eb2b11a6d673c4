"""Times a schedule's launches on the device, one by one."""

import math
import time
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from devmem.launch.building import instantiate
from devmem.launch.launch import Launch
from devmem.launch.schedule import Schedule
from devmem.memory.region import Region
from devmem.runtime.constants import Store
from devmem.runtime.executable import Step
from devmem.runtime.inputs import InputData
from devmem.runtime.instance import Instance
from devmem.runtime.pools import Managers, Pools
from devmem.runtime.submissions import submissions_of


class Times(NamedTuple):
    """The least seconds that each took, in any repeat."""

    launches: dict[Launch, float]
    whole: float


def time_launches(
    schedule: Schedule,
    managers: Managers,
    store: Store,
    inputs: Sequence[InputData] | None,
    repeats: int,
) -> Times:
    """It runs on copies of the inputs, which kernels may write to. Without inputs, on zeros."""
    if not schedule.launches:
        return Times({}, 0.0)
    pools = Pools(schedule.lifetimes(), managers)
    instance, launches = instantiate(managers.transitions.device, schedule, store, pools)
    *each, whole = pools.holding(partial(_times, instance, repeats), inputs)
    steps = instance.loaded.executable.steps
    return Times({launches[step]: x for step, x in zip(steps, each, strict=True)}, whole)


def _times(
    instance: Instance, repeats: int, inputs: Sequence[InputData] | None, pools: list[Region]
) -> list[float]:
    """The seconds of each step, and then of all together."""
    device, steps = instance.device, instance.loaded.executable.steps
    connection, owners = device.connection, []
    given = [device.allocate(x.nbytes, name=x.name) for x in instance.loaded.given]
    for region in given:
        region.address()  # which keeps it there
    dispatches = iter(instance.dispatches(instance.regions(given, pools)))
    bound = {step: [*islice(dispatches, len(step.parts))] for step in steps}

    def record(steps: Sequence[Step]) -> list[Any]:
        """A recording for each submission."""
        recordings, own = [], [dispatch for step in steps for dispatch in bound[step]]
        for part in submissions_of(steps, device.limits) or [slice(None)]:
            recordings.append(connection.driver.record(own[part]))
            owners.append(connection.owner_of(recordings[-1], "discard"))
        return recordings

    def replay(submissions: list[Any]) -> Any:
        for recording in submissions:
            connection.driver.replay(0, recording)
            token = connection.driver.signal(0)
        return token

    def least(parts: Sequence[Sequence[Step]]) -> list[float]:
        recordings = [connection.call(record, part) for part in parts]
        best = [math.inf] * len(parts)
        for _ in range(1 + repeats):  # drivers finish building at the first launch
            _reset(given[len(instance.loaded.owned) :], inputs)
            device.synchronize()
            for k, submissions in enumerate(recordings):
                start = time.perf_counter()
                connection.wait(connection.call(replay, submissions))
                best[k] = min(best[k], time.perf_counter() - start)
        return best

    return least([[step] for step in steps]) + least([steps])


def _reset(copies: Sequence[Region], inputs: Sequence[InputData] | None) -> None:
    for k, copy in enumerate(copies):
        source = np.zeros(copy.nbytes, np.uint8) if inputs is None else inputs[k]
        if isinstance(source, Region):
            copy.copy_from(source.subregion(0, copy.nbytes))
        else:
            copy.write(source)
