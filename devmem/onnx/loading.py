"""`load`: a model as a `Program`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from devmem.compiler.fixed_function import FixedFunction
from devmem.compiler.program import Program, manager_for
from devmem.errors import InvalidArgument, InvalidModel, LimitExceeded
from devmem.memory.device import Device
from devmem.memory.manager import MemoryManager
from devmem.memory.tensor import Tensor
from devmem.onnx.interface import Input, UnknownRank, check_input
from devmem.onnx.interpreter import Interpreter, check_support
from devmem.onnx.model import Body, Model, ModelSource, read
from devmem.onnx.patterns import join_normalizations
from devmem.spec import Spec
from devmem_shaders.sizes import example

_FIRST_SIDE = 224
_FIRST_LENGTH = 128


class ModelProgram(Program):
    """A program that takes a model's inputs, by position or by name, and returns its outputs."""

    def __init__(
        self,
        model: Model,
        manager: MemoryManager,
        shapes: Mapping[str, Sequence[int | range]],
        **options: Any,
    ) -> None:
        if unknown := sorted(shapes.keys() - model.inputs.keys()):
            raise InvalidArgument(
                f"The model has no input {', '.join(unknown)}. It has {', '.join(model.inputs)}."
            )
        self.declared = model.inputs
        """The dtype and shape of each input, with the names of its symbolic sizes."""
        self.outputs = model.graph.outputs
        """The names of the results. A model with one returns it bare, others return a tuple."""
        self.interface = model.interface
        examples = [_example(name, each, shapes.get(name)) for name, each in model.inputs.items()]
        guessed = any(
            name not in shapes and example.shape != declared.shape
            for (name, declared), example in zip(model.inputs.items(), examples, strict=True)
        )
        function = FixedFunction(_Forward(model))
        free = [
            (number, axis)
            for number, declared in enumerate(model.inputs.values())
            for axis, size in enumerate(declared.shape or ())
            if isinstance(size, str)
        ]
        super().__init__(
            function,
            examples,
            manager,
            [*model.inputs],
            tentative=guessed,
            free_axes=free,
            **options,
        )
        options.pop("scratch_manager", None)
        self.remake = partial(ModelProgram, model, shapes=dict(shapes), **options)


class _Forward:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._expansions: dict[Hashable, Body] = {}

    def __call__(self, *tensors: Tensor) -> Any:
        inputs = dict(zip(self._model.inputs, tensors, strict=True))
        for name, tensor in inputs.items():
            check_input(name, self._model.inputs[name], tensor)
        _tie_named_sizes(self._model.inputs, inputs)
        results = Interpreter(self._model, self._expansions).run(inputs)
        return results[0] if len(results) == 1 else tuple(results)


def _tie_named_sizes(declared: Mapping[str, Input], inputs: Mapping[str, Tensor]) -> None:
    """Inputs' sizes of one name become one symbol. Exporters' names can lie, so they may differ."""
    named: dict[int | str, tuple[str, int]] = {}
    for name, tensor in inputs.items():
        for label, size in zip(declared[name].shape or (), tensor.shape, strict=False):
            owner, first = named.setdefault(label, (name, size))
            if label != "?" and owner != name and example(first) == example(size):
                _ = first == size  # which records it


def load(
    source: ModelSource | Model,
    device: Device | str | None = None,
    manager: MemoryManager | None = None,
    *,
    shapes: Mapping[str, Sequence[int | range]] | None = None,
    constants: Mapping[str, Any] | None = None,
    memory_limit: int | None = None,
    scratch_manager: MemoryManager | None = None,
    precision: DTypeLike = "float32",
    tune: bool = False,
) -> ModelProgram:
    """Read an ONNX file, its bytes or a `ModelProto`. The last four options are `compile`'s.

    Symbolic sizes follow each call's inputs. Until the first call, `memory` is that for `shapes`,
    which maps input names to shapes, or else for one picture of 224x224 or one sequence of 128.
    `constants` builds in the values of inputs, which calls then leave out, or replaces weights.
    """
    return ModelProgram(
        source if isinstance(source, Model) else runnable(source, constants),
        manager_for(device, manager),
        shapes or {},
        memory_limit=memory_limit,
        scratch_manager=scratch_manager,
        precision=precision,
        tune=tune,
    )


def runnable(source: ModelSource, constants: Mapping[str, Any] | None = None) -> Model:
    """The model as the interpreter takes it, or a refusal that names all that devmem lacks."""
    model = read(source, constants)
    check_support(model)
    join_normalizations(model.graph)
    return model


def _example(name: str, declared: Input, shape: Sequence[int | range] | None) -> Spec:
    if shape is not None:
        example = Spec(shape, declared.dtype)
        check_input(name, declared, example)
        return example
    if declared.shape is None:
        raise UnknownRank(f"The model gives no rank for input {name}. Pass its shape in `shapes`.")
    free = _FIRST_SIDE if len(declared.shape) == 4 else _FIRST_LENGTH
    sizes = [
        size if isinstance(size, int) else free if axis else 1
        for axis, size in enumerate(declared.shape)
    ]
    try:
        return Spec(sizes, declared.dtype)
    except LimitExceeded as error:
        raise InvalidModel(f"Input {name} has absurd dimensions. {error}") from None
