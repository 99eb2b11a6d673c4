"""Tells a user which line recorded a condition, and which sizes an error is about."""

import sys
from collections.abc import Sequence

from devmem.compiler.control import FlowGraph
from devmem.compiler.fixed_function import FixedFunction
from devmem.errors import ShapeError
from devmem.launch.generalising import UNRELATED_TO_SIZES, all_symbolic, extents_of
from devmem.memory.device import Device
from devmem.runtime.inputs import Signatures
from devmem_shaders.symbols import Symbols


def new_symbols(device: Device) -> Symbols:
    return Symbols(_recording_line if device.guarded else str)


def _recording_line() -> str:
    """The innermost line that compares or pins a size."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals["__name__"].startswith("devmem_shaders.symbol"):
        frame = frame.f_back
    return f" ({frame.f_code.co_filename}:{frame.f_lineno})"


def conflicting_axes(
    function: FixedFunction, device: Device, names: Sequence[str], signatures: Signatures
) -> str:
    """A sentence on the inputs' axes that cause a `ShapeError`, or nothing."""
    symbols, extents = Symbols(), [*extents_of(signatures).items()]
    try:
        FlowGraph(device, all_symbolic(signatures, symbols), symbols).trace(function.restored())
    except ShapeError:
        latest = symbols.latest[-1].polynomial if symbols.latest else ()
        cause = symbols.symbols_of(symbols.mismatch() or latest)
        found = (extent for number, extent in enumerate(extents) if number in cause)
        listed = ", and ".join(f"axis {axis} of input {names[k]} is {n}" for (k, axis), n in found)
        return listed and f"Here, {listed}."
    except UNRELATED_TO_SIZES:
        raise
    except Exception:  # the function takes only plain sizes
        pass
    return ""
