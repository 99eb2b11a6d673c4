"""From a schedule to an executable: its kernels are built, and its launches become steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from devmem.launch.guarded import launch_guarded
from devmem.launch.launch import Launch, slot_of
from devmem.launch.numbering import Numbering
from devmem.launch.panels import cuts_of, packing_cuts
from devmem.launch.schedule import Schedule
from devmem.launch.size_map import SizeMap
from devmem.launch.steps import steps_of
from devmem.launch.symbolic_plan import plan_in_order
from devmem.memory.faults import FLAG_BYTES
from devmem.memory.region import Region
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.runtime.arithmetic import Evaluator
from devmem.runtime.constants import Store
from devmem.runtime.executable import Executable, PoolPlan, Result, Step
from devmem.runtime.inputs import Signatures
from devmem.runtime.instance import Instance
from devmem.runtime.loaded import LoadedExecutable
from devmem.runtime.pools import Managers, Pools
from devmem.runtime.trees import map_tensors
from devmem_shaders import general
from devmem_shaders.kernels.flags import clear_flags
from devmem_shaders.lowering.dots import EmulateDots
from devmem_shaders.module import Module
from devmem_shaders.sizes import example
from devmem_shaders.symbols import Symbols

if TYPE_CHECKING:
    from devmem.memory.device import Device


def instantiate(
    device: Device, schedule: Schedule, store: Store, pools: Pools | None = None
) -> tuple[Instance, dict[Step, Launch]]:
    """A schedule of plain sizes, ready to run, and the launch behind each of its steps."""
    plan, managers = (pools.plan, pools.managers) if pools else (None, None)
    executable, launches = _executable(device, schedule, plan, None, managers)
    origins = dict(zip([*executable.preparation, *executable.steps], launches, strict=True))

    def run_guarded(step: Step, regions: Mapping[Slot, Region]) -> None:
        launch_guarded(origins[step], step, regions)

    guard = run_guarded if device.guarded else None
    loaded = LoadedExecutable(device, executable, store, managers, guard)
    return loaded.instance_in(pools), origins


def symbolic_executable(
    device: Device,
    schedule: Schedule,
    symbols: Symbols,
    template: Signatures,
    managers: Managers | None = None,
    limit: int | None = None,
) -> Executable | None:
    """For all sizes that meet the conditions of `symbols`, or None if its limits refuse theirs."""
    numbering, plan = Numbering(symbols, symbols.given), None
    if managers:
        typical = example if schedule.limits else symbols.typical()
        plan = plan_in_order(schedule.lifetimes(), managers, numbering, typical)
    for size, most in schedule.limits:
        numbering.limit(size, most, "its bands were planned for such sizes")
    if plan and limit is not None:
        total: Any = 0
        for size in chain(*plan.sizes):
            total = numbering.apply("+", total, size)
        numbering.limit(total, limit, f"its pool takes at most {limit:,} bytes")
    executable = SizeMap(numbering.number)(
        _executable(device, schedule, plan, numbering, managers)[0]
    )
    arithmetic = numbering.arithmetic(symbols.conditions)
    if Evaluator(arithmetic).refusal(symbols.examples):
        return None
    return replace(executable, signatures=template, arithmetic=arithmetic)


def _executable(
    device: Device,
    schedule: Schedule,
    plan: PoolPlan | None,
    numbering: Numbering | None,
    managers: Managers | None,
) -> tuple[Executable, Sequence[Launch]]:
    launches, flags = schedule.launches, None
    if count := len(schedule.slots("flag")):
        flags = Slot(FLAG_BYTES * count, "output", "flags of faults")
        launches = [_clearing(device, flags), *launches]
    # Any program may be saved, and then loaded under a `total_limit`.
    cuts = {launch: cuts_of(launch) for launch in launches} if plan else {}
    if managers and managers.streamer:
        cuts |= packing_cuts(schedule, managers.streamer.limit)
    runs = [*([x] for x in schedule.preparation), launches]
    *preparation, steps = steps_of(runs, numbering, cuts)
    executable = Executable(
        schedule.inputs,
        schedule.signatures,
        map_tensors(lambda x: Result(slot_of(x), x.shape, x.dtype), schedule.results),
        steps,
        _for_packer(device, [step for (step,) in preparation], schedule.preparation),
        plan,
        flags,
        distinct_inputs=plan is not None or any(map(_rereads_an_input, launches)),
        unshared_bytes=schedule.unshared_bytes,
    )
    return executable, schedule.preparation + launches


def _for_packer(device: Device, steps: list[Step], launches: Sequence[Launch]) -> list[Step]:
    """A device that only builds has the same kernels run by another."""
    if device.packer is device or not steps:
        return steps
    modules = [_portable(launch.build.module) for launch in launches]
    binaries = device.packer.connection.build(lambda driver: driver.binaries(modules)) or []
    return [replace(step, kernel=x) for step, x in zip(steps, binaries, strict=True)]


def _portable(module: Module) -> Module:
    if any(node.op == "dot" for node in module.traced.nodes()):
        return Module(EmulateDots(module.traced).run(), module.target)
    return module


def _rereads_an_input(launch: Launch) -> bool:
    writes_input = any(slot.role == "input" for slot in launch.written)
    return writes_input and launch.build.module.analysis.rereads


def _clearing(device: Device, flags: Slot) -> Launch:
    words = Tensor(device, (flags.nbytes // FLAG_BYTES,), np.dtype("uint32"), flags)
    return Launch.of(device, clear_flags, words.shape, [general(words)], None, "flags")
