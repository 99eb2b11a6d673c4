"""What a backend implements: a `Backend` that finds devices, and a `Driver` for each one.

The core validates every argument, keeps sub-regions, statistics and pools to itself, and makes
one call at a time to a driver, from any thread, except where an optional hook says otherwise.
A driver reports only what nobody can foresee: `OutOfDeviceMemory`, `BuildFailed`, `DeviceLost` or
another `DriverError`.

A queue is a number below `Limits.queues`. Each call that takes one is ordered after all earlier
calls on that queue, and sees everything that they wrote.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from devmem.errors import Unsupported
from devmem.hal.exchange import Exchange
from devmem_shaders.targets import Target

if TYPE_CHECKING:
    from devmem_shaders.module import Module

API_VERSION = 1
SUBMISSION_SECONDS = 0.1
"""A fifth of the shortest watchdog known, that of Linux's drivers for Mali and VideoCore."""
MOST_GATHERED = 16
"""Launches and copies that a driver with `submission_seconds` may hold back until a `signal`."""
_LARGE_GPU_BYTES = 7 << 29  # cards of 4 GiB report a little less

Bytes = NDArray[np.uint8]
"""One-dimensional and contiguous."""
BlockT = TypeVar("BlockT")
KernelT = TypeVar("KernelT")
TokenT = TypeVar("TokenT")
ImageKind = Literal["texture_3d", "texture_2d", "texture_array", "image_buffer"]


@dataclass(frozen=True)
class Limits:
    """What a device's memory and queues allow. The core splits or refuses work beyond them."""

    memory: int
    """Bytes of device memory."""
    max_allocation: int
    max_binding: int
    """The largest range of a block that one launch may see."""
    binding_alignment: int
    max_groups: int = 65_535
    """Workgroups in one dispatch."""
    queues: int = 1
    import_alignment: int | None = None
    """What the address and size of imported memory must be multiples of. None: no import."""
    staging: int = 0
    """Bytes that the driver sets aside for transfers, besides the blocks that it is asked for."""
    image_dtypes: tuple[str, ...] = ()
    """NumPy's names of the types that an image's channels can have. Empty: no images."""
    max_texture_3d: tuple[int, int, int] = (0, 0, 0)
    max_texture_2d: tuple[int, int] = (0, 0)
    """Width and height in texels, also of each layer of a texture array."""
    max_texture_layers: int = 0
    max_image_buffer: int = 0
    submission_seconds: float | None = None
    """About how long the work between two signals may take. None: there is no watchdog."""
    writes_stand_ins: bool = False
    """Whether kernels may also write to a lent array, which stays lent until the next `lend`."""


class Image(NamedTuple):
    """An image whose texels have four channels. Integers are not normalised."""

    kind: ImageKind
    extent: tuple[int, int, int]
    """Width, height, and depth or layers. An axis that the kind lacks has extent 1."""
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.extent) * 4 * self.dtype.itemsize


@dataclass(frozen=True)
class Adapter:
    """A device that a backend has found, but not yet opened."""

    name: str
    kind: Literal["cpu", "gpu"]
    """What does the work: a software driver's device is a "cpu"."""
    driver: str
    """The driver's name and version, for reports."""
    limits: Limits
    target: Target
    handle: Any = field(default=None, repr=False)
    """Whatever the backend needs in order to open it."""
    dlpack_device: tuple[int, int] | None = None
    """DLPack's type and number for the device, if its `Exchange` exports arrays."""
    adopted: Any = field(default=None, repr=False)
    """An application's queue, as `Backend.adopt` gave it. It is queue 0, and is never destroyed."""
    integrated: bool = False
    """Whether it is, or may be, a GPU without memory of its own."""
    features: frozenset[str] | None = None
    """What its binaries need. They load on any device of the backend that has all of it.

    None: only on a device of the same name, with the same driver.
    """
    packer: Adapter | None = field(default=None, repr=False)
    """If its kernels cannot run on this machine: a device that packs its weights in its place."""
    missing_compiler: str = ""
    """Why it cannot build kernels here, and the remedy. It then serves only saved programs."""

    @property
    def is_large_gpu(self) -> bool:
        """Such a card is taken to be fast without being timed."""
        return self.kind == "gpu" and not self.integrated and self.limits.memory >= _LARGE_GPU_BYTES


class Binding(NamedTuple):
    """A range of a block. `offset` respects `binding_alignment`, and `size` `max_binding`."""

    block: Any
    offset: int
    size: int


class Dispatch(NamedTuple):
    """`groups` workgroups of a kernel, in a row."""

    kernel: Any
    bindings: tuple[Binding, ...]
    words: bytes
    """The run-time arguments: at most 32 native i32."""
    groups: int
    barrier: bool
    """Whether it must wait for the earlier dispatches of its list, and see their writes."""


class TableRow(NamedTuple):
    """The part of a dispatch that is the same at every size."""

    kernel: Any
    blocks: tuple[int, ...]
    """For each binding, the number of its block among those that a launch is given."""
    words: int


class Binary(NamedTuple):
    """A built kernel as plain data: all that a driver needs in order to load it again."""

    code: bytes
    name: str
    group_size: int
    buffers: int
    words: int
    scratch: int = 0
    """Bytes that the driver must set aside for each running workgroup."""

    @classmethod
    def of(cls, module: Module, code: bytes, scratch: int = 0) -> Binary:
        function, size = module.function, module.grid.group_size
        return cls(code, function.name, size, len(module.buffers), function.parameters, scratch)


class Backend(ABC):
    """The object that a `devmem.backends` entry point names."""

    api_version: int
    """The value of `API_VERSION` that the backend was written for, as a literal."""

    preference: int = 0
    """Of the backends that offer a GPU, the highest is tried first for the default device."""

    fork_safe: bool = False
    """Whether it starts no native driver. After a fork, the core refuses all that do."""

    @abstractmethod
    def adapters(self) -> Sequence[Adapter]:
        """List the usable devices, in an order that is the same in every process.

        Import the driver's bindings here, not when the plugin is imported.

        Raises:
            BackendUnavailable: The message gives the cause and the remedy.
        """

    @abstractmethod
    def open(self, adapter: Adapter) -> Driver[Any, Any, Any]:
        """Open a device. Each call gives an independent driver.

        The adapter's limits and target may be narrower than those listed.
        """

    def adapter_for(self, model: str) -> Adapter:
        """Optional: describe a processor that this machine need not have, to build for it.

        Raises:
            InvalidArgument: The model is unknown. The message lists those that are known.
        """
        raise Unsupported("This backend builds only for the devices that it finds.")

    def adopt(self, adapter: Adapter, queue: Any) -> Any:
        """Optional: check an application's queue, and give the value for `Adapter.adopted`.

        Raises:
            InvalidArgument: It is not an in-order queue of this device.
        """
        raise Unsupported("This backend cannot adopt an application's queue.")


class Driver(ABC, Generic[BlockT, KernelT, TokenT]):
    """An open device. Blocks, kernels and tokens are the driver's own objects."""

    concurrent_waits: bool = False
    """Whether `wait` and `poll` may be called during any other call but `close`."""

    takes_tables: bool = False
    """Whether it has `prepare_table` and `launch_table`."""

    @abstractmethod
    def allocate(self, nbytes: int, alignment: int) -> BlockT:
        """Reserve memory with unspecified contents, and fail now rather than at first use.

        `nbytes` is a positive multiple of 64 up to `max_allocation`. `alignment` is a power of
        two, and matters only where blocks have an `address`.

        Raises:
            OutOfDeviceMemory: Nothing stays reserved, and retrying is safe.
        """

    @abstractmethod
    def free(self, block: BlockT) -> None:
        """Release a block. It comes at most once, after all work that uses it has finished."""

    @abstractmethod
    def write(self, queue: int, block: BlockT, offset: int, data: Bytes) -> None:
        """Copy at least one byte, at any offset, to the device. `data` may change on return."""

    @abstractmethod
    def read(self, queue: int, block: BlockT, offset: int, out: Bytes) -> None:
        """Fill `out`, at least one byte, from any offset. It is complete on return."""

    @abstractmethod
    def copy(self, queue: int, target: BlockT, to: int, source: BlockT, at: int, size: int) -> None:
        """Queue a copy of at least one byte. The ranges may share a block, but never overlap."""

    @abstractmethod
    def build(self, modules: Sequence[Module]) -> list[KernelT]:
        """Compile kernels, which live until `release` or `close`. A program's arrive together.

        Raises:
            BuildFailed: The message holds the compiler's log.
        """

    @abstractmethod
    def launch(self, queue: int, dispatches: Sequence[Dispatch]) -> None:
        """Queue at least one dispatch. Those without a barrier between them may overlap."""

    @abstractmethod
    def signal(self, queue: int) -> TokenT:
        """Start all queued work, and give a token for its end. Tokens are simply dropped."""

    @abstractmethod
    def wait(self, token: TokenT) -> None:
        """Return when the token's work has finished and the host can see its writes."""

    @abstractmethod
    def poll(self, token: TokenT) -> bool:
        """Whether the token's work has finished. This never blocks."""

    @abstractmethod
    def close(self) -> None:
        """Release everything. The queues are idle or the device is lost, and no call follows."""

    # The remaining hooks are optional.

    def read_array(
        self, queue: int, block: BlockT, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> NDArray[Any]:
        """`read` into a new, dense array of at least one element."""
        out = np.empty(shape, dtype)
        self.read(queue, block, offset, out.ravel().view(np.uint8))
        return out

    def binaries(self, modules: Sequence[Module]) -> list[Binary] | None:
        """Compile kernels into plain data. A driver that does gets `load` in place of `build`.

        Unlike other hooks, these two run beside the others, though one at a time among themselves.

        Raises:
            BuildFailed: The message holds the compiler's log.
        """
        return None

    def load(self, binaries: Sequence[Binary]) -> list[KernelT]:
        """Make kernels of what `binaries` gave for such a device, perhaps in another process.

        Raises:
            BuildFailed: The device cannot run one of them. None stays loaded.
        """
        raise Unsupported("This backend loads no binaries.")

    def object_file(self, name: str, dispatches: Sequence[Dispatch]) -> bytes:
        """An object for the system's linker. Like `binaries`, this runs beside other hooks.

        Its `void name(void *const blocks[], void *scratch)` runs the dispatches in order. Their
        kernels are `Binary`s, and their blocks are indices into `blocks`.
        """
        raise Unsupported("This backend writes no object files for C. The cpu backend does.")

    def release(self, kernel: KernelT) -> None:
        """Free a kernel after its last launch has ended. No recording of it is replayed again."""

    def pending(self, queue: int, block: BlockT, nbytes: int, writing: bool) -> TokenT | None:
        """A token for the unfinished work that this read or write would wait for, if there is any.

        The core waits for it while other calls go on, and then uses a `host_view` if there is one.
        """
        return None

    def keep_only(self, blocks: Sequence[BlockT]) -> None:
        """Free all other blocks: an exception cut an allocation short. The queues are idle."""

    def after_fork(self) -> bool:
        """Make ready for use in a forked child, and return True, if the backend is `fork_safe`.

        The parent's other threads are gone, and one of them may have been in the middle of a call.
        """
        return False

    def order(self, queue: int, token: TokenT) -> None:
        """Make a queue's later work wait for another queue's token."""
        self.wait(token)

    def record(self, dispatches: Sequence[Dispatch]) -> Any:
        """Prepare dispatches for many replays.

        A block may be freed before a recording that names it, which is then never replayed.
        """
        return dispatches

    def replay(self, queue: int, recording: Any) -> None:
        """Queue a recording, even while an earlier replay of it is still running."""
        self.launch(queue, recording)

    def discard(self, recording: Any) -> None:
        """Release a recording, after all its replays have finished."""

    def prepare_table(self, rows: Sequence[TableRow]) -> Any:
        """Prepare at least one row for launches at many sizes. The result is simply dropped."""
        raise Unsupported("This backend takes no tables.")

    def launch_table(
        self,
        queue: int,
        table: Any,
        blocks: Sequence[BlockT],
        offsets: NDArray[np.int64],
        words: NDArray[np.int64],
        groups: NDArray[np.int64],
    ) -> None:
        """Queue the rows, each after the one before. The arrays hold their figures end to end.

        A binding runs from its offset to the end of its block, and a row may have no groups.
        """
        raise Unsupported("This backend takes no tables.")

    def address(self, block: BlockT) -> int | None:
        """The block's device address, on interfaces that have pointers."""
        return None

    def host_view(self, block: BlockT) -> Bytes | None:
        """The block's own bytes, if they are coherent with the device and stay mapped."""
        return None

    def import_memory(self, memory: Bytes) -> BlockT:
        """Wrap a caller's memory, which respects `import_alignment`. `free` drops the wrapper."""
        raise Unsupported("This backend cannot import memory.")

    def stand_in(self) -> BlockT | None:
        """A block without memory, if kernels can read any array and finish before a call returns.

        It goes to `lend` and into bindings, and is simply dropped. Those are only read, unless the
        limits say `writes_stand_ins`.
        """
        return None

    def lend(self, block: BlockT, array: NDArray[Any]) -> None:
        """Make a stand-in mean a dense array in the next launch or replay, whenever recorded."""
        raise Unsupported("This backend has no stand-ins.")

    def exchange(self) -> Exchange | None:
        """The hooks that share the API's own objects with other libraries."""
        return None

    def allocate_image(self, image: Image) -> Any:
        """Reserve an image that fits the limits, and fail now rather than at first use.

        The result goes to the image hooks alone, and never into a binding.

        Raises:
            OutOfDeviceMemory: Nothing stays reserved, and retrying is safe.
        """
        raise Unsupported("This backend has no images.")

    def free_image(self, image: Any) -> None:
        """Release an image. It comes at most once, after all work that uses it has finished."""
        raise Unsupported("This backend has no images.")

    def copy_to_image(self, queue: int, image: Any, source: BlockT, at: int) -> None:
        """Queue a copy of all texels, bit for bit. `at` is a multiple of 64.

        In the block they have no gaps, with width as the fastest axis and depth as the slowest.
        """
        raise Unsupported("This backend has no images.")

    def copy_from_image(self, queue: int, target: BlockT, to: int, image: Any) -> None:
        """The reverse of `copy_to_image`."""
        raise Unsupported("This backend has no images.")


class BinaryDriver(Driver[BlockT, KernelT, TokenT]):
    """For a driver that has `binaries` and `load`, and so needs no `build` of its own."""

    def build(self, modules: Sequence[Module]) -> list[KernelT]:
        return self.load(self.binaries(modules) or [])
