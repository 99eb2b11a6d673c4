"""The threads that run kernels. They spin briefly between launches, and then sleep."""

import ctypes
import os
import threading
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from devmem.vendor import TableRow, aligned_host_memory, at_once, mark_driver_thread
from devmem_cpu.images import system_convention
from devmem_cpu.loader import Code, yield_address
from devmem_cpu.prebuilt import support_image
from devmem_cpu.processors import Processor


class Kernel(NamedTuple):
    address: int
    code: Code
    """It stays mapped for as long as anything refers to the kernel."""
    scratch: int = 0


Command: TypeAlias = "tuple[Kernel, array[int], array[int], int]"
"""A kernel, its buffers' addresses, its words and the number of its workgroups."""
Work = Callable[[], None]

_LINE_WORDS = 16
_LOOKS_BEFORE_SLEEP = 12_000
"""A few milliseconds. A helper that sleeps between calls often wakes on the caller's own core."""
_RELAX = {"x86_64": "@llvm.x86.sse2.pause()", "aarch64": "@llvm.aarch64.hint(i32 1)"}


def team_source(processor: Processor) -> str:
    with open(os.path.join(os.path.dirname(__file__), "team.ll"), encoding="utf-8") as file:
        source = file.read().replace("$relax", _RELAX[processor.architecture])
    return source.replace("$system", system_convention(processor))


class Team:
    def __init__(self, processor: Processor, threads: int) -> None:
        self._code = Code(support_image(team_source(processor), processor))
        functions, pointer, integer = self._code.functions, ctypes.c_void_p, ctypes.c_int64
        # Without types, its argument is not converted.
        self._lead = ctypes.CFUNCTYPE(None)(functions["lead"])
        self._assist = ctypes.CFUNCTYPE(None, pointer, integer, integer)(functions["assist"])
        self._relocate = Kernel(functions["relocate"], self._code)
        self._scratch = aligned_host_memory(0, 64)
        self._lines = np.zeros((2 + threads, _LINE_WORDS), np.int64)
        self._lines[0, 1:3] = threads, yield_address()
        self._address = self._lines.ctypes.data
        self.forget_helpers()

    def forget_helpers(self) -> None:
        """They start with the first work for them, and a forked child has none."""
        self._lines[:, 0] = 0  # no command, and no workgroup left of one
        self._helpers: list[tuple[threading.Thread, SimpleQueue[bool]]] = []
        self._asleep: deque[SimpleQueue[bool]] = deque()

    def reserve_scratch(self, nbytes: int) -> None:
        """Give each thread at least so much, a multiple of 64. No work may be running."""
        threads = len(self._lines) - 2
        if threads * nbytes > self._scratch.size:
            scratch = aligned_host_memory(threads * nbytes, 64)
            starts = scratch.ctypes.data + nbytes * np.arange(threads)
            self._lines[2:, 2], self._scratch = starts, scratch

    def relocation(self, buffers: "array[int]", number: int, cell: "array[int]") -> Command:
        """A command that makes an offset in `buffers` an address, from the one in `cell`."""
        target = buffers.buffer_info()[0] + number * buffers.itemsize
        arguments = array("Q", [target, buffers[number]])
        return self._relocate, arguments, cell, 1

    def prepare(self, commands: Sequence[Command]) -> Work:
        """A function that runs the commands. There is at least one."""
        job = (ctypes.c_uint64 * (2 + 4 * len(commands)))(0, len(commands))
        job[2:] = [
            field
            for kernel, buffers, words, groups in commands
            for field in (kernel.address, buffers.buffer_info()[0], words.buffer_info()[0], groups)
        ]
        job.held = self, commands  # type: ignore[attr-defined]  # it points into them
        alone = all(groups == 1 for *_, groups in commands)
        return self.work(job, alone=alone)

    def work(self, job: "ctypes.Array[ctypes.c_uint64]", *, alone: bool) -> Work:
        job[0] = self._address
        return partial(self._lead if alone else self._lead_helpers, ctypes.byref(job))

    def _lead_helpers(self, job: object) -> None:
        while len(self._helpers) < len(self._lines) - 3:
            self._start_helper()
        while self._asleep:
            at_once(partial(self._asleep[0].put, True), self._asleep.popleft)
        self._lead(job)

    def close(self) -> None:
        for _, alarm in self._helpers:
            alarm.put(False)
        for helper, _ in self._helpers:
            if helper.is_alive():
                helper.join()

    def _start_helper(self) -> None:
        alarm: SimpleQueue[bool] = SimpleQueue()
        alarm.put(True)
        arguments = len(self._helpers) + 1, alarm
        helper = threading.Thread(target=self._help, args=arguments, name="devmem-cpu", daemon=True)
        self._helpers.append((helper, alarm))  # first, so that no two ever get one number
        helper.start()

    def _help(self, number: int, alarm: SimpleQueue[bool]) -> None:
        mark_driver_thread()
        while alarm.get():
            self._assist(self._address, number, _LOOKS_BEFORE_SLEEP)
            self._asleep.append(alarm)


class CommandTable:
    """Commands whose addresses, words and workgroups each run sets anew."""

    def __init__(self, team: Team, rows: Sequence[TableRow]) -> None:
        self._rows = rows  # which keep their kernels mapped
        self._blocks = np.array([block for row in rows for block in row.blocks], np.intp)
        self._buffers = np.zeros(len(self._blocks), np.int64)
        self._words = np.zeros(sum(row.words for row in rows), np.int32)
        job = (ctypes.c_uint64 * (2 + 4 * len(rows)))(0, len(rows))
        kernels, buffers, words, self._groups = np.asarray(job).view(np.int64)[2:].reshape(-1, 4).T
        kernels[:] = [row.kernel.address for row in rows]
        buffers[:] = _starts(self._buffers, [len(row.blocks) for row in rows])
        words[:] = _starts(self._words, [row.words for row in rows])
        self._alone, self._together = (team.work(job, alone=alone) for alone in (True, False))

    def run(
        self,
        addresses: list[int],
        offsets: NDArray[np.int64],
        words: NDArray[np.int64],
        groups: NDArray[np.int64],
    ) -> None:
        np.add(np.array(addresses)[self._blocks], offsets, self._buffers)
        self._words[:], self._groups[:] = words, groups
        (self._together if groups[groups.argmax()] > 1 else self._alone)()  # `max` is slower


def _starts(items: NDArray[np.integer], lengths: list[int]) -> NDArray[np.int64]:
    """The addresses of runs of these lengths, which lie end to end."""
    starts: NDArray[np.int64] = np.cumsum([0, *lengths[:-1]]) * items.itemsize + items.ctypes.data
    return starts
