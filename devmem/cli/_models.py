"""What the subcommands that take a model have in common."""

import argparse
import os
import re

from devmem.spec import Spec

_EXTENT = re.compile(r"(\d+)(?:\.\.(\d+)(?::([1-9]\d*))?)?", re.ASCII)


def is_saved(path: str | os.PathLike[str]) -> bool:
    """Whether it is, or was meant to be, a saved program. No ONNX file starts like a ZIP file."""
    if os.fspath(path).endswith(".devmem") or not os.path.isfile(path):
        return os.fspath(path).endswith(".devmem")
    with open(path, "rb") as file:
        return file.read(4) == b"PK\3\4"


def add_shapes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_shape,
        metavar="INPUT=1x1..512",
        help="an input's extents, each a number, FIRST..LAST or FIRST..LAST:STEP (repeatable)",
    )


def described(spec: Spec) -> str:
    extents = [*map(str, spec.shape)]
    for axis, sizes in spec.ranges:
        extents[axis] = f"{sizes[0]}..{sizes[-1]}" + f":{sizes.step}" * (sizes.step != 1)
    return f"{spec.dtype}[{', '.join(extents)}]"


def _shape(text: str) -> tuple[str, tuple[int | range, ...]]:
    name, _, sizes = text.rpartition("=")
    parts = [*map(_EXTENT.fullmatch, sizes.lower().replace(",", "x").split("x") if sizes else [])]
    if not name or not all(parts):
        raise argparse.ArgumentTypeError(
            f"write a shape as image=1x3x224x224 or ids=1x1..512, not {text!r}"
        )
    return name, tuple(
        range(int(first), int(last) + 1, int(step or 1)) if last else int(first)
        for first, last, step in (part.groups() for part in parts if part)
    )
