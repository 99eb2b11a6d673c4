"""The backend's own native code ships built, so that saved programs run without LLVM.

`tests/backends/test_cpu_support.py` checks `prebuilt.json`, and writes it if run as a script.
"""

import json
import os
import zlib
from functools import cache
from typing import Any

from devmem_cpu.images import Image, build_images
from devmem_cpu.processors import Processor

PATH = os.path.join(os.path.dirname(__file__), "prebuilt.json")


def support_image(source: str, processor: Processor) -> Image:
    """A source that was edited since the file was written is built like a kernel."""
    if shipped := _shipped().get(key_of(source, processor)):
        return Image(bytes.fromhex(shipped["code"]), shipped["functions"])
    return build_support(source, processor)


def key_of(source: str, processor: Processor) -> str:
    return f"{_plainest(processor)} {zlib.crc32(source.encode()):08x}"


def build_support(source: str, processor: Processor) -> Image:
    return build_images([source], _plainest(processor), optimise=False)[0]


def _plainest(processor: Processor) -> Processor:
    """Such code gains only from Arm's atomic instructions."""
    return Processor("generic", processor.architecture, processor.features & {"lse"})


@cache
def _shipped() -> dict[str, Any]:
    with open(PATH, "rb") as file:
        return dict(json.load(file))
