"""Every error derives from `Error` and from the built-in that fits."""

from devmem_shaders.errors import Error, KernelError

__all__ = [
    "AllocationTooLarge",
    "BackendUnavailable",
    "BuildFailed",
    "CopyNeeded",
    "DeviceLost",
    "DeviceMismatch",
    "DriverError",
    "DtypeError",
    "Error",
    "InvalidArgument",
    "InvalidModel",
    "InvalidState",
    "KernelError",
    "LeakWarning",
    "LimitExceeded",
    "LimitTooSmall",
    "MemoryFault",
    "OutOfBounds",
    "OutOfDeviceMemory",
    "OutOfRange",
    "Overflow",
    "ShapeError",
    "Unsupported",
    "UnwrittenRead",
    "UseAfterFree",
    "UseAfterLifetime",
]


class InvalidArgument(Error, ValueError):
    """An argument has a value that the call cannot use."""


class ShapeError(InvalidArgument):
    """A tensor has the wrong rank or extents."""


class DtypeError(Error, TypeError):
    """A value has the wrong type or element type."""


class DeviceMismatch(InvalidArgument):
    """One call was given memory from two devices."""


class OutOfRange(InvalidArgument, IndexError):
    """A byte range or an index lies outside its region or tensor."""


class Overflow(Error, OverflowError):
    """A finite value is too large for the half precision in which a program stores it."""


class LimitExceeded(InvalidArgument):
    """The work is beyond a stated limit and cannot be split."""


class CopyNeeded(InvalidArgument, BufferError):
    """Memory cannot be shared with another library in the way that was asked."""


class InvalidModel(InvalidArgument):
    """A model file is damaged or malformed."""


class Unsupported(Error, NotImplementedError):
    """The request is valid, but devmem or the device does not offer it."""


class InvalidState(Error, RuntimeError):
    """The object cannot do this now."""


class UseAfterFree(InvalidState):
    """Memory was used, or freed again, after it was freed."""


class MemoryFault(Error, RuntimeError):
    """Guards stopped work that would have misused memory."""


class OutOfBounds(MemoryFault):
    """A kernel would touch memory before or after a tensor."""


class UnwrittenRead(MemoryFault):
    """Memory would be read before anything wrote it."""


class UseAfterLifetime(MemoryFault):
    """A managed tensor would be read after another took its bytes."""


class LeakWarning(RuntimeWarning):
    """Guards found memory still allocated when its device closed."""


class OutOfDeviceMemory(MemoryError, Error):  # in this order, since tblib calls `__new__`
    """The device, or the limit set on it, has no room for the request."""


class AllocationTooLarge(OutOfDeviceMemory):
    """One request exceeds the device's largest allocation."""


class LimitTooSmall(OutOfDeviceMemory):
    """No schedule fits `memory_limit` or `total_limit`."""

    def __init__(self, limit: int, smallest: int, option: str = "memory_limit") -> None:
        super().__init__(limit, smallest, option)
        self.limit, self.smallest, self.option = limit, smallest, option

    def __str__(self) -> str:
        return (
            f"The program does not fit a {self.option} of {self.limit:,} bytes. "
            f"The smallest limit that works is {self.smallest:,}."
        )


class BackendUnavailable(Error, RuntimeError):
    """A backend or device is unknown or cannot start."""


class DriverError(Error, RuntimeError):
    """A driver call failed."""


class BuildFailed(DriverError):
    """A driver's compiler rejected a kernel."""


class DeviceLost(DriverError):
    """The device accepts no further work."""
