"""Compiles on several cores. llvmlite has one lock for all its calls, so that takes processes.

They also keep LLVM's 75 MiB out of this one.
"""

import marshal
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from devmem_cpu.linker import Sections
from devmem_cpu.processors import Processor

_WORTH_A_PROCESS = 100_000
"""Characters of IR. LLVM takes about as long for them as a process takes to start."""
_FEWEST_OF_A_PROGRAM = 3
"""Eager calls have fewer kernels, and each would start a process."""
_MOST_STRAGGLERS = 8
"""A program with control flow builds its later segments in small batches, as it reaches them."""
_stragglers_left = 0
_SCRIPT = os.path.join(os.path.dirname(__file__), "compiler.py")


def compiled_apart(
    sources: Sequence[str], processor: Processor, optimise: bool, cores: int
) -> dict[str, Sections]:
    """Those that workers compiled. The caller compiles the rest, and so also meets their errors."""
    count = min(cores, len(sources), sum(map(len, sources)) // _WORTH_A_PROCESS)
    if _spares_llvm(len(sources)):
        count = max(count, 1)
    # An application that embeds Python may name itself here.
    if not count or "python" not in os.path.basename(sys.executable or "").lower():
        return {}
    shares: list[list[str]] = [[] for _ in range(count)]
    for source in sorted(sources, key=len, reverse=True):
        min(shares, key=lambda share: sum(map(len, share))).append(source)
    settings = processor.name, processor.architecture, processor.features, optimise
    compiled: dict[str, Sections] = {}
    with suppress(OSError), ExitStack() as stack:
        workers = [_start(stack) for _ in shares]
        for worker, share in zip(workers, shares, strict=True):
            assert worker.stdin
            worker.stdin.write(marshal.dumps((settings, share)))
            worker.stdin.close()
        for worker, share in zip(workers, shares, strict=True):
            assert worker.stdout
            output = worker.stdout.read()
            with suppress(EOFError, ValueError):  # it ended early
                compiled.update(zip(share, marshal.loads(output), strict=True))
    return compiled


def _spares_llvm(kernels: int) -> bool:
    """Whether so many kernels are worth a worker only to keep LLVM out of this process."""
    global _stragglers_left
    is_program = kernels >= _FEWEST_OF_A_PROGRAM
    _stragglers_left = _MOST_STRAGGLERS if is_program else _stragglers_left - 1
    return _stragglers_left >= 0 and "llvmlite.binding" not in sys.modules


def _start(stack: ExitStack) -> "subprocess.Popen[bytes]":
    worker = subprocess.Popen(
        [sys.executable, "-S", "-P", _SCRIPT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    stack.enter_context(worker)
    stack.callback(worker.kill)
    return worker
