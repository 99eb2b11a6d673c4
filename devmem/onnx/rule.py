"""How an ONNX operator is defined in terms of devmem's.

A rule is a function. It gets a node's inputs by position and its attributes by name, so one rule
serves the opsets before and after an attribute became an input. An attribute that the rule does
not name, itself or in an unpacked TypedDict, is refused.
A parameter's annotation says in which form it takes an input.

A rule with a parameter `lib` computes through it, and so serves the host as well as the device:
when a node is folded, `lib` works on arrays, and `Data` stays an array.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any, Protocol, TypeAlias, TypeVar, get_args

import numpy as np

from devmem import ops
from devmem.errors import InvalidModel, InvalidState, Unsupported
from devmem.memory.context import active
from devmem.memory.tensor import Tensor
from devmem.onnx import arrays
from devmem.onnx.model import NEWEST_OPSET, Node
from devmem.onnx.tensors import NARROW_INTEGERS, Array
from devmem.ops.general.control import item, items
from devmem.ops.general.exact import mixed_power, reduce_exactly
from devmem_shaders.sizes import varies

F = TypeVar("F", bound=Callable[..., Any])
_MOST_PARAMETERS = 64
_SUPPLIED = {"lib", "outputs", "path", "trips"}
"""Parameters of a rule that are no attributes."""


class Library(Protocol):
    """The operators of `devmem.ops` and of `devmem.ops.exact`, by name."""

    def __getattr__(self, name: str) -> Callable[..., Tensor]: ...


HOST: Any = arrays
DEVICE: Any = SimpleNamespace(**vars(ops), mixed_power=mixed_power, reduce_exactly=reduce_exactly)


class Deferred:
    """A tensor whose computation waits, since some rules can do better than read it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def tensor(self) -> Tensor:
        raise NotImplementedError


class SizeArray(Deferred):
    """A small array in which some numbers are symbolic sizes."""

    def numbers(self) -> list[Any]:
        raise NotImplementedError


Value: TypeAlias = Tensor | Array | Deferred
"""Arrays are constants: weights, and the results of shape arithmetic."""


def on_device(value: Value) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Deferred):
        return value.tensor()
    context = active()
    if context is None:
        raise InvalidState("Rules run only while a program is traced.")
    if value.dtype == np.float64:
        raise Unsupported("devmem's tensors cannot hold the element type double.")
    if value.dtype in NARROW_INTEGERS:
        raise Unsupported(f"devmem only dequantises constants of the element type {value.dtype}.")
    return context.device.tensor(value)


def on_host(value: Any) -> Array:
    """Each value that a run gives it then needs an executable of its own."""
    if isinstance(value, SizeArray):
        return np.array(value.numbers()).astype(value.dtype).reshape(value.shape)
    if isinstance(value, Tensor | Deferred):
        x, context = on_device(value), active()
        if x.size > _MOST_PARAMETERS or context is None:
            raise Unsupported(f"A parameter of the shape {x.shape} must not depend on data.")
        bits = f"i{x.dtype.itemsize}" if x.dtype.kind == "f" else x.dtype
        numbers = context.read(x, int(np.ones((), x.dtype).view(bits)))
        return np.array([*map(int, numbers)], bits).view(x.dtype).reshape(x.shape)
    return np.asarray(value)


def _numbers(value: Any) -> list[Any]:
    """Integers stay symbolic, also those that are read from the device."""
    if isinstance(value, SizeArray):
        return value.numbers()
    if isinstance(value, Tensor) and value.dtype.kind != "f":
        return [item(value)] if value.size == 1 else items(value)
    return [*on_host(value).ravel().tolist()]


def integers_of(value: Any) -> list[int]:
    return [number if varies(number) else int(number) for number in _numbers(value)]


def one_number(value: Any) -> Any:
    if len(numbers := _numbers(value)) != 1:
        raise InvalidModel(f"Expected one number, but got {len(numbers)}.")
    return numbers[0]


Data: TypeAlias = Annotated[Tensor, on_device]
OptionalData: TypeAlias = Annotated[Tensor | None, on_device]
Known: TypeAlias = Annotated[Array, on_host]
OptionalKnown: TypeAlias = Annotated[Array | None, on_host]
Ints: TypeAlias = Annotated[Sequence[int], integers_of]
OptionalInts: TypeAlias = Annotated[Sequence[int] | None, integers_of]
Int: TypeAlias = Annotated[int, one_number]
OptionalInt: TypeAlias = Annotated[int | None, one_number]
Float: TypeAlias = Annotated[float, one_number]


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    signature: inspect.Signature
    until: int

    def unknown_attributes(self, node: Node) -> list[str]:
        known = set(self.signature.parameters)
        for parameter in self.signature.parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                known |= get_args(parameter.annotation)[0].__annotations__.keys()
        return [name for name in node.attributes if name not in known - _SUPPLIED]

    def apply(
        self,
        node: Node,
        inputs: Sequence[Value | None],
        lib: Library,
        callers: str = "",
        trips: Sequence[int] = (),
    ) -> Any:
        """A parameter named `outputs` is told which of the node's outputs are used.

        One named `path` gets a name that differs for each node, and for each call of a function.
        One named `trips` gets the number of the present trip of each loop around the node.
        """
        named = dict(node.attributes)
        if "outputs" in self.signature.parameters:
            named["outputs"] = [bool(name) for name in node.outputs]
        if "path" in self.signature.parameters:
            named["path"] = callers + ",".join(node.outputs)
        if "trips" in self.signature.parameters:
            named["trips"] = trips
        if "lib" in self.signature.parameters:
            named["lib"] = lib
        try:
            bound = self.signature.bind(*inputs, **named)
        except TypeError as error:
            raise InvalidModel(f"Its inputs and attributes do not fit: {error}.") from None
        for name, value in bound.arguments.items():
            parameter = self.signature.parameters[name]
            (convert,) = getattr(parameter.annotation, "__metadata__", [lambda x: x])
            convert = on_host if convert is on_device and lib is HOST else convert
            if parameter.kind is parameter.VAR_POSITIONAL:
                bound.arguments[name] = [None if each is None else convert(each) for each in value]
            elif value is not None:
                bound.arguments[name] = convert(value)
            elif parameter.default is not parameter.empty:
                bound.arguments[name] = parameter.default
        return self.function(*bound.args, **bound.kwargs)


RULES: dict[str, list[Rule]] = {}


def rule(*names: str, until: int = NEWEST_OPSET) -> Callable[[F], F]:
    """Define these operators. A rule `until` an opset serves the versions up to that one."""

    def register(function: F) -> F:
        for name in names:
            RULES.setdefault(name, []).append(Rule(function, inspect.signature(function), until))
            RULES[name].sort(key=lambda each: each.until)
        return function

    return register


def rule_for(node: Node) -> Rule | None:
    if node.schema is None and not node.proto.domain:
        return None  # the model's opset is older than the operator
    version = node.schema.since_version if node.schema else 1
    return next((each for each in RULES.get(node.name, ()) if version <= each.until), None)


def require(condition: object, feature: str) -> None:
    if not condition:
        raise Unsupported(f"devmem does not implement {feature}.")
