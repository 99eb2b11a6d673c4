"""`devmem build`: an ONNX model as a saved program, or as files for C."""

import argparse
from pathlib import Path
from typing import Any

import devmem
from devmem.cli._commands import add_command
from devmem.cli._models import add_shapes, described
from devmem.errors import InvalidArgument, ShapeError


def register(commands: Any) -> None:
    summary = "compile an ONNX model into a file that runs without the compiler"
    parser = add_command(commands, "build", summary, run)
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="an ONNX file")
    add("-o", "--output", metavar="FILE", type=Path, required=True, help="such as model.devmem")
    add("--device", metavar="NAME", help="default: a GPU if there is one, else cpu")
    add("--cpu", metavar="NAME", help="build for this processor, such as haswell or cortex-a76")
    add_shapes(parser)
    add(
        "--state",
        action="append",
        default=[],
        type=_feed,
        metavar="INPUT=OUTPUT",
        help="also compile for `stateful` with these, in which * matches any text (repeatable)",
    )
    add("--precision", choices=("float32", "float16"), default="float32")
    add("--memory-limit", type=int, metavar="N", help="keep the pool within N bytes")
    add("--total-limit", type=int, metavar="N", help="let it be loaded under a total_limit of N")
    add("--tune", action="store_true", help="time other algorithms, and keep the fastest")
    add("--c", action="store_true", help="write FILE.o, FILE.h and FILE.weights for a C program")


def run(options: argparse.Namespace) -> None:
    from devmem.onnx import load

    if options.output.exists() and options.output.samefile(options.model):
        raise InvalidArgument(f"{options.output} is the model itself. Choose another output.")
    if options.c and options.state:
        raise InvalidArgument("A program for C keeps no state. Pass its outputs back yourself.")
    if options.c and options.total_limit is not None:
        raise InvalidArgument("A program for C streams no weights. Use --memory-limit.")
    device = devmem.device(options.device or ("cpu" if options.cpu or options.c else None))
    if options.cpu:
        adapter = device.plugin.adapter_for(options.cpu)
        device = devmem.Device(device.backend, device.number, device.plugin, adapter)
    shapes = dict(options.shape)
    program = load(
        options.model,
        device.reopen(guarded=False) if device.guarded else device,
        shapes=shapes,
        precision=options.precision,
        memory_limit=options.memory_limit,
        total_limit=options.total_limit,
        tune=options.tune,
    )
    if options.state:
        program.stateful(dict(options.state))
    if options.c:
        from devmem.runtime.saved.c_export import export

        if any(example.ranges for example in program.inputs.values()):
            raise ShapeError("A program for C has fixed shapes. Give `--shape` no range.")
        paths = export(options.output, program, program.outputs)
    else:
        program.save(options.output)
        paths = [options.output]
    print(f"Built for {device.id}: {device.name}.")
    for name, example in program.inputs.items():
        guessed = name not in shapes and example.shape != program.declared[name].shape
        print(f"  input {name}: {described(example)}" + ", since no --shape was given" * guessed)
    for path in paths:
        print(f"  {path}: {Path(path).stat().st_size:,} bytes")


def _feed(text: str) -> tuple[str, str]:
    name, _, output = text.partition("=")
    if not name or not output:
        raise argparse.ArgumentTypeError(f"write a state as 'past.*=present.*', not {text!r}")
    return name, output
