"""Recurrent layers."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

from devmem import ops
from devmem.errors import InvalidModel, ShapeError
from devmem.memory.tensor import Tensor
from devmem.onnx.rule import Data, OptionalData, rule
from devmem_shaders.kernels.recurrent import ACTIVATIONS

_NAMES = {name.replace("_", ""): name for name in ACTIVATIONS}


class Layer(TypedDict, total=False):
    activation_alpha: Sequence[float]
    activation_beta: Sequence[float]
    activations: Sequence[bytes]
    clip: float
    direction: str
    hidden_size: int
    layout: int
    output_sequence: int
    """Before opset 7: whether the first output is required."""


def _options(r: Tensor, layer: Layer) -> dict[str, Any]:
    if layer.get("hidden_size", r.shape[-1]) != r.shape[-1]:
        raise ShapeError(f"hidden_size is {layer['hidden_size']}, but R has the shape {r.shape}.")
    return {
        "direction": layer.get("direction", "forward"),
        "activations": _activations(layer) or None,
        "clip": layer.get("clip"),
        "batch_first": bool(layer.get("layout")),
    }


def _activations(layer: Layer) -> list[tuple[Any, ...]]:
    """Each takes the next alpha and beta, if it has such parameters and any are left."""
    alphas, betas = iter(layer.get("activation_alpha", ())), iter(layer.get("activation_beta", ()))
    found = []
    for given in layer.get("activations", ()):
        if not (name := _NAMES.get(given.decode(errors="replace").lower())):
            raise InvalidModel(f"There is no activation {given!r}.")
        defaults = ACTIVATIONS[name][1]
        found.append((name, *map(next, (alphas, betas), defaults)))
    return found


@rule("RNN")
def rnn(
    x: Data,
    w: Data,
    r: Data,
    bias: OptionalData = None,
    lengths: OptionalData = None,
    hidden: OptionalData = None,
    **layer: Unpack[Layer],
) -> Sequence[Tensor]:
    options = _options(r, layer)
    if options["activations"]:  # the default has two, whatever the direction, and exporters copy it
        options["activations"] = options["activations"][: r.shape[0]]
    return ops.rnn(x, w, r, bias, lengths, hidden, **options)


@rule("GRU")
def gru(
    x: Data,
    w: Data,
    r: Data,
    bias: OptionalData = None,
    lengths: OptionalData = None,
    hidden: OptionalData = None,
    *,
    linear_before_reset: int = 0,
    **layer: Unpack[Layer],
) -> Sequence[Tensor]:
    options, linear = _options(r, layer), bool(linear_before_reset)
    return ops.gru(x, w, r, bias, lengths, hidden, linear_before_reset=linear, **options)


@rule("LSTM")
def lstm(
    x: Data,
    w: Data,
    r: Data,
    bias: OptionalData = None,
    lengths: OptionalData = None,
    hidden: OptionalData = None,
    memory: OptionalData = None,
    peepholes: OptionalData = None,
    *,
    input_forget: int = 0,
    **layer: Unpack[Layer],
) -> Sequence[Tensor]:
    options = _options(r, layer)
    options["input_forget"] = bool(input_forget)
    return ops.lstm(x, w, r, bias, lengths, hidden, memory, peepholes, **options)


@rule("ReverseSequence")
def reverse_sequence(x: Data, lengths: Data, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    return ops.reverse_sequence(x, lengths, time_axis=time_axis, batch_axis=batch_axis)
