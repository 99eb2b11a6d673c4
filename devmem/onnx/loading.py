"""`load`: a model as a program. The compiler is imported only for what the cache lacks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from devmem.hal.locks import Lock
from devmem.memory.device import Device
from devmem.memory.manager import MemoryManager
from devmem.onnx.cache import Entry
from devmem.onnx.interface import Input, Interface
from devmem.onnx.program import ModelProgram
from devmem.runtime.inputs import InputData, Signatures
from devmem.runtime.pools import Managers
from devmem.runtime.program import BuiltProgram, Configuration
from devmem.runtime.registry import manager_for
from devmem.runtime.report import MemoryReport
from devmem.runtime.saved.archive import Content
from devmem.spec import Spec

if TYPE_CHECKING:
    from devmem.compiler.measuring.profile import Profile
    from devmem.compiler.tracing import Graph
    from devmem.launch.schedule import Schedule
    from devmem.onnx.compiling import CompiledModel
    from devmem.onnx.model import Model, ModelSource
    from devmem.runtime.state import StatePlan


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
    shares_pools = manager is not None or scratch_manager is not None  # which shapes its plans
    manager, shapes = manager_for(device, manager), dict(shapes or {})
    options: dict[str, Any] = {"memory_limit": memory_limit, "precision": precision, "tune": tune}
    entry = None if shares_pools else Entry.of(source, constants, manager.device, shapes, options)
    if entry and (content := entry.content()):
        return CachedModel(content, entry, manager, shapes, options)
    from devmem.onnx.compiling import CompiledModel, read_model

    model = read_model(source, constants, entry)
    return CompiledModel(model, manager, shapes, entry, scratch_manager=scratch_manager, **options)


class CachedModel(ModelProgram):
    """Runs the executables that the cache had. For anything else it makes a `CompiledModel`."""

    def __init__(
        self,
        content: Content,
        entry: Entry,
        manager: MemoryManager,
        shapes: Mapping[str, Sequence[int | range]],
        options: dict[str, Any],
    ) -> None:
        BuiltProgram.__init__(self, content.inputs, Managers(manager, manager))
        self.declared = {
            name: Input(*each) for name, each in content.attributes["declared"].items()
        }
        self.outputs = content.attributes["outputs"]
        self.interface = Interface.of(content.attributes["interface"])
        self._content, self._entry, self._shapes, self._options = content, entry, shapes, options
        self._made: CompiledModel | None = None
        self._making = Lock()
        for executable in content.executables:
            self.add(executable)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.compiler().__reduce__()

    def compiler(self) -> CompiledModel:
        """It shares this program's executables, weights and pool."""
        return self._made or self._making.call(self._make_compiler)

    @property
    def memory(self) -> MemoryReport:
        return (self._current is None and self._content.memory) or self._latest().memory

    def profile(self, /, *inputs: Any, repeats: int = 5, **named: Any) -> Profile:
        compiler = self._at_latest_shapes()
        profile = compiler.profile(*inputs, repeats=repeats, **named)
        self._current = compiler._current
        return profile

    def schedule(self) -> Schedule:
        return self._at_latest_shapes().schedule()

    def trace(self, *examples: Spec) -> Graph:
        return self.compiler().trace(*examples)

    def _plan_state(self, mapping: Mapping[str, str | int]) -> StatePlan:
        return self.compiler()._plan_state(mapping)

    def _make_compiler(self) -> CompiledModel:
        from devmem.onnx.compiling import CompiledModel, cached_model

        if self._made is None:
            arguments = cached_model(self._entry), self.manager, self._shapes, self._entry
            self._made = CompiledModel(*arguments, (self, self._content), **self._options)
        return self._made

    def _at_latest_shapes(self) -> CompiledModel:
        compiler = self.compiler()
        compiler._current = self._current or compiler._current
        return compiler

    def _existing(self, signatures: Signatures) -> Configuration | None:
        return None if self._made else super()._existing(signatures)

    def _configure(self, signatures: Signatures) -> Configuration:
        return self.compiler().configuration(signatures)

    def _first_run(self, found: Configuration, sources: list[InputData]) -> Any:
        return self.compiler()._first_run(found, sources)

    def _inline(self, inputs: Sequence[Any]) -> Any:
        return self.compiler()._inline(inputs)

    def _latest(self) -> Configuration:
        first = self._content.signatures
        known = self._current or (first is not None and super()._existing(first))
        return known or self.compiler()._latest()
