"""The kernel behind every elementwise operator, copy and transposition."""

import devmem_shaders as kl
from devmem_shaders.kernels.formula import Output


@kl.Kernel
def elementwise(out: Output, lanes: int, span: int) -> None:
    """Each position covers `span` elements of the last axis."""
    *outer, part = kl.position()
    width = out.buffer.shape[-1]
    start = part * span
    nothing = kl.constant(0, kl.i32.with_lanes(lanes))
    if span == lanes:
        out.store((*outer, start), nothing, count=width - start)
        return
    end = kl.minimum(start + span, width)
    whole = end & -lanes
    for column in kl.loop(start, whole, lanes):
        out.store((*outer, column), nothing)
    with kl.when(whole < end):
        out.store((*outer, whole), nothing, count=end - whole)
