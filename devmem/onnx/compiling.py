"""A model in the compiler's hands. What it compiles goes into the cache."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from devmem.compiler.fixed_function import FixedFunction
from devmem.compiler.program import Program
from devmem.hal.locks import Lock
from devmem.memory.manager import MemoryManager
from devmem.memory.tensor import Tensor
from devmem.onnx.cache import Entry
from devmem.onnx.examples import examples_of
from devmem.onnx.files import ModelFiles
from devmem.onnx.interface import Input, NotATensor, check_input
from devmem.onnx.interpreter import Interpreter, check_support
from devmem.onnx.model import Body, Model, ModelSource, read
from devmem.onnx.patterns import join_normalizations
from devmem.onnx.program import ModelProgram
from devmem.onnx.sequences import NOTHING
from devmem.runtime.constants import FilingStore
from devmem.runtime.executable import Executable
from devmem.runtime.packing import Filer
from devmem.runtime.pools import Managers
from devmem.runtime.program import Configuration, signatures_of
from devmem.runtime.saved.content import Content
from devmem.spec import Spec
from devmem_shaders.sizes import example

_MOST_CACHED = 16
"""An entry grows to so many executables, and one program adds to it so often."""


class CompiledModel(ModelProgram, Program):
    def __init__(
        self,
        model: Model,
        manager: MemoryManager,
        shapes: Mapping[str, Sequence[int | range]],
        entry: Entry | None = None,
        cached: tuple[Content, FilingStore, Managers] | None = None,
        **options: Any,
    ) -> None:
        """`cached` is what a program took from the entry, and where it keeps its memory."""
        if model.containers:
            raise NotATensor(
                f"A program's inputs are tensors, unlike {', '.join(model.containers)}. "
                "`InferenceSession` takes sequences and optionals."
            )
        self.declared, self.outputs = model.inputs, model.graph.outputs
        self.interface = model.interface
        self._entry = entry
        self._earlier = cached[0] if cached else None
        self._filing = cached[1] if cached else FilingStore()
        self._shared_managers = cached[2] if cached else None
        self._stored: list[Executable] = []
        self._additions = 0
        self._caching = Lock(before=manager.device.connection.building)
        examples, guessed = examples_of(model.inputs, shapes)
        function = FixedFunction(_Forward(model))
        free = {
            (number, axis): size
            for number, declared in enumerate(model.inputs.values())
            for axis, size in enumerate(declared.shape or ())
            if isinstance(size, str)
        }
        super().__init__(
            function,
            examples,
            manager,
            [*model.inputs],
            tentative=guessed,
            size_names=free,
            **options,
        )
        options.pop("scratch_manager", None)
        self.remake = partial(CompiledModel, model, shapes=dict(shapes), **options)

    def _compile_examples(self, examples: Sequence[Spec], tentative: bool) -> None:
        earlier = self._earlier
        if self._shared_managers:  # one total_limit covers both programs
            self._managers = self._lowering.managers = self._shared_managers
        if self._entry:  # packed weights go to a file, so that only those in use take memory
            known = [*earlier.every_executable()] if earlier else []
            self._filing.file = Filer(self.device, known, self._entry.write_weights)
            self._store = self._lowering.store = self._filing
            self._lowering.used = partial(_update_cache, weakref.ref(self))
        if earlier:
            self._first = earlier.signatures, earlier.memory
            for signatures in earlier.served():
                if all(type(n) is int for shape, _, _ in signatures for n in shape):
                    self._history.note(tuple(signatures))
        else:
            super()._compile_examples(examples, tentative)
            first = None if self._routine else self._current  # whose memory only a build can tell
            self._first = (first.signatures, first.memory) if first else (None, None)
            self._lowering.used()
        tokens = any(examples[k].dtype.kind == "i" and axis for k, axis in self.size_names)
        if tentative and tokens and (earlier.routine if earlier else self._routine):
            # Each text has its own length, so already the first call compiles with symbols.
            self._history.note(signatures_of(examples))

    def _latest(self) -> Configuration:
        if self._current is None and self._initial_shape_error is None:  # it came from the cache
            if (first := self._first[0]) is None:
                super()._compile_examples([*self.inputs.values()], True)
            else:
                self._current = self.configuration(first)
        return super()._latest()

    def _store_what_is_new(self) -> None:
        self._filing.loads = 0
        content, known = self.content(ahead=False), {*map(id, self._stored)}
        executables = [*content.every_executable()]
        if not self._entry or known.issuperset(map(id, executables)):
            return
        self._stored, self._additions = executables, self._additions + 1
        attributes = content.attributes | {"interface": asdict(self.interface)}
        signatures, memory = self._first
        content = content._replace(attributes=attributes, signatures=signatures, memory=memory)
        if self._earlier:
            content = content.joined(self._earlier)
        full = max(len(content.executables), self._additions) > _MOST_CACHED
        if (full and (self._earlier or self._additions > 1)) or not self._entry.store(
            self.device, content
        ):
            self._entry = None


def _update_cache(reference: weakref.ref[CompiledModel]) -> None:
    if (model := reference()) and model._entry and model._filing.loads:
        model._caching.call(model._store_what_is_new)


class _Forward:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._expansions: dict[Hashable, Body] = {}

    def __call__(self, *tensors: Tensor) -> Any:
        inputs = dict(zip(self._model.inputs, tensors, strict=True))
        for name, tensor in inputs.items():
            check_input(name, self._model.inputs[name], tensor)
        _tie_named_sizes(self._model.inputs, inputs)
        parts = self._model.parts.items()
        whole: Any = {k: NOTHING if x is None else [inputs[name] for name in x] for k, x in parts}
        results = Interpreter(self._model, self._expansions).run(inputs | whole)
        return results[0] if len(results) == 1 else tuple(results)


def _tie_named_sizes(declared: Mapping[str, Input], inputs: Mapping[str, Tensor]) -> None:
    """Inputs' sizes of one name become one symbol. Exporters' names can lie, so they may differ."""
    named: dict[int | str, tuple[str, int]] = {}
    for name, tensor in inputs.items():
        for label, size in zip(declared[name].shape or (), tensor.shape, strict=False):
            owner, first = named.setdefault(label, (name, size))
            if label != "?" and owner != name and example(first) == example(size):
                _ = first == size  # which records it


def runnable(source: ModelSource | ModelFiles, constants: Mapping[str, Any] | None = None) -> Model:
    """The model as the interpreter takes it, or a refusal that names all that devmem lacks."""
    model = read(source, constants)
    check_support(model)
    join_normalizations(model.graph)
    return model
