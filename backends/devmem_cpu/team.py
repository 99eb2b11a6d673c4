"""The threads that run kernels. They spin briefly between launches, and then sleep."""

import ctypes
import platform
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from queue import SimpleQueue
from typing import TypeAlias

import numpy as np

from devmem_cpu.compiler import Compiler

Command: TypeAlias = "tuple[int, array[int], array[int], int]"
"""A kernel's address, its buffers' addresses, its words and the number of its workgroups."""
Work = Callable[[], None]

_LINE_WORDS = 16
_PATIENCE = 2000
"""Looks for work before a helper sleeps: a few hundred microseconds."""
_YIELD = "SwitchToThread" if platform.system() == "Windows" else "sched_yield"
_RELAX = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "amd64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.hint(i32 1)",
    "arm64": "call void @llvm.aarch64.hint(i32 1)",
}


class Team:
    def __init__(self, compiler: Compiler, threads: int) -> None:
        relax = _RELAX.get(platform.machine().lower(), "")
        source = files(__package__).joinpath("team.ll").read_text()
        source += f"define internal void @relax() {{\n{relax}\nret void\n}}\n"
        source += f"define internal void @give_way() {{\ncall i32 @{_YIELD}()\nret void\n}}\n"
        source += f"declare i32 @{_YIELD}()"
        lead, assist, self._relocate = compiler.load([source] * 3, ["lead", "assist", "relocate"])
        pointer, integer = ctypes.c_void_p, ctypes.c_int64
        self._lead = ctypes.CFUNCTYPE(None)(lead)  # without types, its argument is not converted
        self._assist = ctypes.CFUNCTYPE(None, pointer, integer, integer)(assist)
        self._compiler = compiler  # it owns the code
        self._lines = np.zeros((2 + threads, _LINE_WORDS), np.int64)
        self._lines[0, 1] = threads
        self._address = self._lines.ctypes.data
        self._alarms: list[SimpleQueue[bool]] = [SimpleQueue() for _ in range(1, threads)]
        self._asleep = list(self._alarms)
        self._helpers = [
            threading.Thread(target=self._help, args=(k, alarm), name="devmem-cpu", daemon=True)
            for k, alarm in enumerate(self._alarms, start=1)
        ]
        for helper in self._helpers:
            helper.start()

    def relocation(self, buffers: "array[int]", number: int, cell: "array[int]") -> Command:
        """A command that makes an offset in `buffers` an address, from what `cell` points to."""
        target = buffers.buffer_info()[0] + number * buffers.itemsize
        arguments = array("Q", [target, buffers[number]])
        return self._relocate, arguments, cell, 1

    def prepare(self, commands: Sequence[Command]) -> Work:
        """A function that runs the commands. There is at least one."""
        job = (ctypes.c_uint64 * (2 + 4 * len(commands)))(self._address, len(commands))
        job[2:] = [
            field
            for kernel, buffers, words, groups in commands
            for field in (kernel, buffers.buffer_info()[0], words.buffer_info()[0], groups)
        ]
        job.commands = commands  # type: ignore[attr-defined]  # it points into them
        alone = all(groups == 1 for *_, groups in commands)
        return partial(self._lead if alone else self._lead_helpers, ctypes.byref(job))

    def _lead_helpers(self, job: object) -> None:
        while self._asleep:
            self._asleep.pop().put(True)
        self._lead(job)

    def close(self) -> None:
        for alarm in self._alarms:
            alarm.put(False)
        for helper in self._helpers:
            helper.join()

    def _help(self, number: int, alarm: SimpleQueue[bool]) -> None:
        while alarm.get():
            self._assist(self._address, number, _PATIENCE)
            self._asleep.append(alarm)
