"""Checks the CPU kernels' inner loops for processors that need not be at hand.

    python -m benchmarks.inner_loops

No inner loop may touch the stack. On Arm, llvm-mca estimates each loop's cycles, and products must
reach 85% of the core's multiply-add rate. It assumes that every load hits the first-level cache.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import devmem
from devmem import Spec, ops
from devmem_cpu.compiler import Compiler
from devmem_cpu.images import kernel_source
from devmem_cpu.processors import PROCESSORS

LEAST_RATE = 0.85
X86 = "haswell", "westmere"
_ITERATIONS = 200
_PRODUCTS = {
    re.compile(r"fmla\s+v\d+\.4s"): 4,
    re.compile(r"sdot\s+v\d+\.4s"): 16,
    re.compile(r"([su]mull2?|[su]mlal2?|mla|mul)\s+v\d+\.8h"): 8,
    re.compile(r"([su]mull2?|[su]mlal2?|mla|mul)\s+v\d+\.4s"): 4,
}
"""How many products each Arm instruction makes."""
_X86_MULTIPLY = re.compile(r"v?(fmadd|mulps|pmadd|pdp)")
_VECTOR = re.compile(r"\bv\d+\.|%[xy]mm")
_STACK = re.compile(r"\[(sp|x29)\b|\(%rsp|Spill|Reload")


class Core(NamedTuple):
    model: str
    """Its name in llvm-mca."""
    floats: int
    """The most products of f32 that it can add up in a cycle."""
    bytes: int


CORES = {
    "cortex-a72": Core("cortex-a72", floats=4, bytes=8),  # one fmla, or one smull with its sadalp
    # Two fmla or sdot. LLVM models a cortex-a76 as an A57, but the N1 has the A76's pipelines.
    "cortex-a76": Core("neoverse-n1", floats=8, bytes=32),
}


class Case(NamedTuple):
    name: str
    kernel: str
    function: Callable[..., Any]
    spec: Spec

    @property
    def is_product(self) -> bool:
        return self.kernel == "product_by_rows"

    @property
    def processors(self) -> list[str]:
        return [*CORES, *X86] if self.is_product else [*CORES]


def _convolution(
    name: str, dtype: str, side: int, depth: int, filters: int, size: int, **options: Any
) -> Case:
    groups = options.get("groups", 1)
    shape = filters, depth // groups, size, size
    function = ops.conv2d if dtype == "float32" else ops.quantized_conv2d
    weights = np.zeros(shape, dtype if dtype == "float32" else "int8")
    kernel = "slide_unrolled" if dtype == "float32" else "product_of_terms"
    return Case(
        f"{name}, {'f32' if dtype == 'float32' else '8 bits'}",
        kernel if groups > 1 else "product_by_rows",
        lambda x: function(x, weights, pads=size // 2, layout="nhwc", **options),
        Spec((1, side, side, depth), dtype),
    )


def cases() -> Iterator[Case]:
    matrix = np.zeros((384, 1536), np.float32)
    yield Case("matmul, f32", "product_by_rows", lambda x: x @ matrix, Spec((128, 384)))
    in_bytes = partial(ops.quantized_matmul, b=matrix.astype(np.int8))
    yield Case(
        "matmul, 8 bits", "product_by_rows", lambda x: in_bytes(x), Spec((128, 384), "uint8")
    )
    yield _convolution("3x3 by Winograd, 28x28x256", "float32", 28, 256, 256, 3)
    yield _convolution("3x3 by Winograd, 14x14x256", "float32", 14, 256, 256, 3)
    for dtype in ("float32", "uint8"):
        yield _convolution("1x1, 56x56x64", dtype, 56, 64, 256, 1)
        yield _convolution("3x3 by 2, 56x56x64", dtype, 56, 64, 128, 3, strides=2)
        yield _convolution("3x3, 7x7x512", dtype, 7, 512, 512, 3)
        yield _convolution("7x7 by 2, 224x224x3", dtype, 224, 3, 64, 7, strides=2)
    for dtype in ("float32", "uint8"):
        for size, stride in ((3, 1), (3, 2), (5, 1), (7, 1)):
            name = f"depthwise {size}x{size} by {stride}"
            yield _convolution(name, dtype, 56, 96, 96, size, strides=stride, groups=96)
    taps = np.random.default_rng(0).integers(1, 9, (9, 9))
    filters: dict[str, Callable[..., Any]] = {
        "gaussian5x5": lambda x: ops.gaussian5x5(x),
        "gaussian_pyramid": lambda x: ops.gaussian_pyramid(x, 2),
        "sobel 3x3": lambda x: ops.sobel(x),
        "sobel 7x7": lambda x: ops.sobel(x, 7),
        "scharr": lambda x: ops.scharr(x),
        "convolve 3x3": lambda x: ops.convolve(x, taps[:3, :3]),
        "convolve 5x5": lambda x: ops.convolve(x, taps[:5, :5]),
        "convolve 9x9": lambda x: ops.convolve(x, taps),
    }
    for name, function in filters.items():
        yield Case(name, "stencil", function, Spec((108, 1920), "uint8"))


def inner_loops(case: Case, processor_name: str) -> list[list[str]]:
    """The instructions of each innermost loop on vectors, in the case's main kernel."""
    cpu, processor = devmem.device("cpu"), PROCESSORS[processor_name]
    adapter = replace(cpu.adapter, handle=processor, target=processor.target(4))
    with devmem.Device("cpu", 0, cpu.plugin, adapter) as device:
        launches = devmem.compile(case.function, case.spec, device=device).schedule().launches
    module = next(x.build.module for x in launches if x.kernel.name == case.kernel)
    assembly = Compiler(processor).assembly(kernel_source(module, processor))
    loops = [loop for loop in _innermost(assembly) if any(map(_VECTOR.search, loop))]
    return loops if case.kernel == "stencil" else [x for x in loops if any(map(_multiplies, x))]


def _innermost(assembly: str) -> list[list[str]]:
    """LLVM's comments say which loop each block is in, and which loops hold no other."""
    loops: dict[str, list[str]] = defaultdict(list)
    inner = []
    for block in re.split(r"\n(?=\.LBB|(?://|#) %bb)", assembly):
        name = block.partition(":")[0].removeprefix(".L")
        if "Inner Loop Header" in block:
            inner.append(name)
        elif member := re.search(r"in Loop: Header=(\w+)", block):
            name = member[1]
        loops[name] += re.findall(r"^\t([a-z].*)", block, re.MULTILINE)
    return [loops[name] for name in inner]


def _products(line: str) -> int:
    return sum(count for pattern, count in _PRODUCTS.items() if pattern.match(line))


def _multiplies(line: str) -> bool:
    return bool(_products(line) or _X86_MULTIPLY.match(line))


def spills(loops: Sequence[Sequence[str]]) -> int:
    return sum(bool(_STACK.search(line)) for loop in loops for line in loop)


def _rate(mca: str, core: Core, case: Case, loop: Sequence[str]) -> float:
    """The loop's products in a cycle, as a part of the most that the core can make."""
    command = [
        mca,
        "-mtriple=aarch64",
        f"-mcpu={core.model}",
        f"-iterations={_ITERATIONS}",
        "-json",
    ]
    done = subprocess.run(
        command, input="\n".join(loop), capture_output=True, text=True, check=True
    )
    cycles = json.loads(done.stdout)["CodeRegions"][0]["SummaryView"]["TotalCycles"] / _ITERATIONS
    peak = core.floats if case.spec.dtype == np.float32 else core.bytes
    return float(sum(map(_products, loop)) / cycles / peak)


def _judge(mca: str, case: Case, processor: str) -> tuple[str, bool]:
    if not (loops := inner_loops(case, processor)):
        return "FAILED: no loop", False
    text, passed = f"{spills(loops)} spills", not spills(loops)
    if processor in CORES and case.kernel != "stencil":
        # The others serve the ends of rows.
        busiest = max(loops, key=lambda loop: sum(map(_products, loop)))
        rate = _rate(mca, CORES[processor], case, busiest)
        text += f", {rate:.0%}"
        passed &= rate >= LEAST_RATE or not case.is_product
    return text if passed else f"FAILED: {text}", passed


def main() -> int | str:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inner_loops", description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19", help="llvm-mca, version 19 or later")
    parser.add_argument("--only", default="", metavar="TEXT", help="cases whose name has TEXT")
    options = parser.parse_args()
    if not shutil.which(options.mca):
        return f"There is no {options.mca}. Install Debian's llvm-19, or name another with --mca."
    table, failures = Table("case", *CORES, *X86, box=box.SIMPLE), 0
    for case in (case for case in cases() if options.only in case.name):
        texts, passed = zip(*(_judge(options.mca, case, x) for x in case.processors), strict=True)
        table.add_row(case.name, *texts)
        failures += passed.count(False)
    if not table.rows:
        return "No case matches --only."
    Console(width=140).print(table)
    return f"{failures} checks failed." if failures else 0


if __name__ == "__main__":
    sys.exit(main())
