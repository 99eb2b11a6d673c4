"""What kernels and operators may know about a device."""

import os
import sys
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Target:
    """The shape of a processor. Schedules follow from this, never from a backend's name.

    The defaults describe a GPU with the least that Vulkan and GLES 3.1 guarantee.
    """

    lockstep: int = 32
    """Invocations that share one instruction stream. At 1, a core runs them one by one."""
    vector_bytes: int = 16
    """The widest vector that one invocation gains from."""
    registers: int = 32
    """How many such vectors an invocation holds without spilling."""
    units: int = 16
    """Cores or multiprocessors that a launch should keep busy."""
    group_size: int = 128
    """The largest workgroup. At 1, larger ones are emulated."""
    group_memory: int = 16 << 10
    """Bytes of workgroup memory."""
    bindings: int = 4
    """Tensors that one kernel may use."""
    loop_budget: int | None = None
    """Loop iterations allowed in one invocation, all loops together."""
    emulated: bool = False
    """A CPU emulates the GPU: every access is costly, and workgroup memory is no cheaper."""
    byte_dot: Literal["vnni", "pmaddwd", "sdot", "smull"] | None = None
    """The instruction behind `dot`. Only `render_llvm` has them. "vnni" takes u8, Arm's two i8."""
    launch_microseconds: float = 8.0
    """What one more launch in a list costs, roughly. It weighs memory saved against time lost."""
    multiply_add: bool = True
    """Whether one instruction adds a product to a sum. If not, the product needs a register."""
    separate_adders: bool = False
    """Whether it does an addition of floats beside each multiply-add, at no cost."""

    @property
    def serial(self) -> bool:
        return self.lockstep == 1

    @property
    def lanes_per_dot(self) -> int:
        """The lanes of a sum that `byte_dot` spreads each dot product over."""
        return 2 if self.byte_dot == "smull" else 1

    def lanes(self, itemsize: int = 4) -> int:
        """How many elements of this size to handle at once."""
        return self.vector_bytes // itemsize if self.serial else 4


def mesa_software_target(reported: Target) -> Target:
    """What lavapipe and llvmpipe really are, given the limits that they report."""
    return replace(
        reported,
        lockstep=8,
        units=len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1,
        loop_budget=65_000,  # they end all loops, silently, after 65,535 iterations in all
        emulated=True,
    )
