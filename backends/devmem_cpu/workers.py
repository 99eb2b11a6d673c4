"""Compiles on several cores. llvmlite has one lock for all its calls, so that takes processes.

They also keep LLVM's 75 MiB out of this one.
"""

import marshal
import os
import subprocess
import sys
import zlib
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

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
    sources: Iterable[str], processor: Processor, optimise: bool, cores: int
) -> list[Sections | str]:
    """What no worker compiled stays a source. The caller compiles it, and so meets its errors."""
    global _stragglers_left
    spares_llvm, characters = "llvmlite.binding" not in sys.modules, 0
    settings = processor.name, processor.architecture, processor.features, optimise
    with ExitStack() as stack:
        workers = _Workers(stack, settings)
        for count, source in enumerate(sources, 1):
            workers.add(source)
            characters += len(source)
            least = spares_llvm and count >= _FEWEST_OF_A_PROGRAM
            workers.send(max(min(cores, count, characters // _WORTH_A_PROCESS), least))
        is_program = len(workers.sources) >= _FEWEST_OF_A_PROGRAM
        _stragglers_left = _MOST_STRAGGLERS if is_program else _stragglers_left - 1
        workers.send(spares_llvm and _stragglers_left >= 0)
        return workers.results()


class _Workers:
    """They compile each source while the caller makes the next."""

    def __init__(self, stack: ExitStack, settings: object) -> None:
        self._stack, self._settings = stack, settings
        self.sources: list[bytes] = []
        """Compressed, since the process would keep the memory that they took."""
        self._sent = 0
        self._shares: dict[subprocess.Popen[bytes], list[int]] = {}

    def add(self, source: str) -> None:
        self.sources.append(zlib.compress(source.encode(), 1))

    def send(self, count: int) -> None:
        """Have at least so many workers. Each waiting source goes to the one with the least."""
        # An application that embeds Python may name itself here.
        can_start = "python" in os.path.basename(sys.executable or "").lower()
        with suppress(OSError):
            while can_start and len(self._shares) < count:
                self._shares[worker := _start(self._stack)] = []
                _tell(worker, self._settings)
        while self._shares and self._sent < len(self.sources):
            worker = min(self._shares, key=self._load_of)
            self._shares[worker].append(self._sent)
            _tell(worker, self.sources[self._sent])
            self._sent += 1

    def results(self) -> list[Sections | str]:
        compiled: dict[int, Sections] = {}
        for worker in self._shares:
            _tell(worker, b"")
        for worker, share in self._shares.items():
            with suppress(EOFError, OSError, ValueError):  # it ended early
                compiled.update(zip(share, marshal.loads(worker.communicate()[0]), strict=True))
        return [compiled.get(k) or zlib.decompress(x).decode() for k, x in enumerate(self.sources)]

    def _load_of(self, worker: "subprocess.Popen[bytes]") -> int:
        return sum(len(self.sources[k]) for k in self._shares[worker])


def _tell(worker: "subprocess.Popen[bytes]", message: Any) -> None:
    assert worker.stdin
    with suppress(OSError):  # it ended early
        worker.stdin.write(marshal.dumps(message))
        worker.stdin.flush()


def _start(stack: ExitStack) -> "subprocess.Popen[bytes]":
    worker = subprocess.Popen(
        [sys.executable, "-S", "-P", _SCRIPT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    stack.callback(_end, worker)
    return worker


def _end(worker: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), worker:  # closing its input writes what is left
        worker.kill()
