"""The root of devmem's errors lives here because imports point towards this package."""


class Error(Exception):
    """The base of every error that devmem raises."""


class KernelError(Error, TypeError):
    """A kernel breaks a rule of the kernel language."""
