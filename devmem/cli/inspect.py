"""`devmem inspect`: the memory that a model needs on each device, before anything is allocated."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import devmem
from devmem.cli._commands import add_command
from devmem.cli._models import add_shapes, described, is_saved
from devmem.errors import (
    BackendUnavailable,
    DeviceMismatch,
    InvalidArgument,
    InvalidState,
    LimitExceeded,
    OutOfDeviceMemory,
)


def register(commands: Any) -> None:
    summary = "show the memory that a model needs, and whether it fits each device"
    parser = add_command(commands, "inspect", summary, run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX file or a saved program")
    add("--device", action="append", metavar="NAME", help="only this device (repeatable)")
    add("--memory-limit", type=int, metavar="N", help="keep the pool within N bytes")
    add_shapes(parser)
    add("--html", metavar="FILE", help="write the memory map for the first device that it fits")


def run(options: argparse.Namespace) -> int:
    """The status is 1 if the model fits no device."""
    if is_saved(options.model):
        return _inspect_saved(options)
    from devmem.onnx import load
    from devmem.onnx.compiling import runnable

    model = runnable(options.model)
    devices = options.device or [devmem.device(), *devmem.devices()]
    shapes, fitting = dict(options.shape), []
    for device in dict.fromkeys(map(devmem.device, devices)):
        try:
            program = load(model, device, shapes=shapes, memory_limit=options.memory_limit)
            fits = _describe(program)
        except (OutOfDeviceMemory, LimitExceeded, InvalidState) as error:
            cause = error.__cause__ if isinstance(error, InvalidState) else error
            if not isinstance(cause, OutOfDeviceMemory | LimitExceeded):
                raise
            print(f"{device.id}  {device.name}\n  Does not fit. {cause}\n", flush=True)
        else:
            if fits:
                fitting.append(program)
    if options.html and fitting:
        title = f"{Path(options.model).name} on {fitting[0].device.id}"
        fitting[0].memory_map(title).save(options.html)
    return 0 if fitting else 1


def _describe(program: devmem.Program) -> bool:
    device, memory = program.device, program.memory
    fits = memory.first_run_bytes <= device.limits.memory
    lines = [f"input {name}: {described(x)}" for name, x in program.inputs.items()]
    lines += str(memory).splitlines()
    share = f"{memory.first_run_bytes / device.limits.memory:.1%} of {device.limits.memory:,} bytes"
    lines.append(f"{'Fits' if fits else 'Does not fit'}: {share}.")
    print(f"{device.id}  {device.name}", *lines, sep="\n  ", end="\n\n", flush=True)
    return fits


def _inspect_saved(options: argparse.Namespace) -> int:
    from devmem.runtime.pools import Managers
    from devmem.runtime.saved.archive import opened
    from devmem.runtime.saved.loading import SavedProgram, device_for

    if options.shape or options.memory_limit is not None:
        raise InvalidArgument("A saved program keeps the shapes and the limit of its build.")
    with opened(options.model) as archive:
        built, content, running = archive.device, archive.content(), []
        executables = [*content.every_executable()]
        kernels = {step.kernel for each in executables for step in each.steps}
        lines = [f"input {name}: {described(x)}" for name, x in content.inputs.items()]
        lines += [f"output {name}" for name in content.attributes.get("outputs", ())]
        lines += [f"state {dict(feeds)}" for feeds in content.state_plans]
        lines.append(f"executables: {len(executables)}, kernels: {len(kernels)}")
        lines += str(content.memory or "").splitlines()
        title = f"Built for {built['backend']}  {built['name']} ({built['driver']})"
        print(title, *lines, sep="\n  ", end="\n\n", flush=True)
        for name in options.device or [None]:
            try:
                running.append(device := device_for(archive, name))
                print(f"Runs on {device.id} ({device.name}).")
            except (BackendUnavailable, DeviceMismatch) as error:
                print(f"Does not run here. {error}")
    if options.html and running:
        title = f"{Path(options.model).name} on {running[0].id}"
        manager = devmem.MemoryManager(running[0])
        SavedProgram(content, Managers(manager, manager)).memory_map(title).save(options.html)
    return 0 if running else 1
