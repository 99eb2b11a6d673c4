"""`devmem demo`: filter and classify a real photo on every device."""

import argparse
from pathlib import Path
from typing import Any

from devmem.cli._commands import add_command
from devmem.errors import Unsupported


def register(commands: Any) -> None:
    summary = "filter a photo and classify it with ResNet-18 on every device"
    parser = add_command(commands, "demo", summary, run)
    parser.add_argument(
        "photo", nargs="?", type=Path, metavar="PHOTO", help="default: scikit-image's cat"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="where the filtered picture goes (default: out/PHOTO-edges.png)",
    )
    parser.add_argument(
        "--device", action="append", metavar="NAME", help="use only this device (repeatable)"
    )


def run(options: argparse.Namespace) -> int:
    try:
        from devmem.demo import tour

        return tour.show(options.photo, options.output, options.device)
    except ModuleNotFoundError as error:
        raise Unsupported(
            f"The demo needs the module {error.name}. "
            "Install its extra from devmem's folder: pip install '.[demo]'"
        ) from error
