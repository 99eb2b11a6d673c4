"""Streams that devmem and an application share."""

from typing import Any, NamedTuple

from devmem.vendor import InvalidArgument
from devmem_cuda.library import primary_context, stream_context

LEGACY = 1
"""The default stream, which some libraries call 0."""
PER_THREAD = 2


class Stream(NamedTuple):
    ptr: int
    """The `cudaStream_t`."""
    owner: Any = None

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr


def adopted(stream: Any, gpu: int) -> Stream:
    pointer = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream
    if type(pointer) is not int or pointer < 0:
        raise InvalidArgument(
            f"Expected a stream with `__cuda_stream__`, or a cudaStream_t, not {stream!r}."
        )
    if pointer == PER_THREAD:
        raise InvalidArgument("A device serves every thread, so it cannot use per-thread streams.")
    if pointer > PER_THREAD and stream_context(pointer) != primary_context(gpu):
        raise InvalidArgument(f"The stream is not in the primary context of GPU {gpu}.")
    return Stream(pointer or LEGACY, stream)
