"""`load`: a model as a program. The compiler is imported only for what the cache lacks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from devmem.memory.device import Device
from devmem.memory.manager import MemoryManager
from devmem.onnx.cache import Entry
from devmem.onnx.cached import CachedModel
from devmem.onnx.program import ModelProgram
from devmem.runtime.registry import manager_for

if TYPE_CHECKING:
    from devmem.onnx.model import Model, ModelSource


def load(
    source: ModelSource | Model,
    device: Device | str | None = None,
    manager: MemoryManager | None = None,
    *,
    shapes: Mapping[str, Sequence[int | range]] | None = None,
    constants: Mapping[str, Any] | None = None,
    memory_limit: int | None = None,
    total_limit: int | None = None,
    scratch_manager: MemoryManager | None = None,
    precision: DTypeLike = "float32",
    tune: bool = False,
) -> ModelProgram:
    """Read an ONNX file, its bytes or a `ModelProto`. The last five options are `compile`'s.

    Symbolic sizes follow each call's inputs. Until the first call, `memory` is that for `shapes`,
    which maps input names to shapes, or else for one picture of 224x224 or one sequence of 128.
    `constants` builds in the values of inputs, which calls then leave out, or replaces weights.
    """
    shares_pools = manager is not None or scratch_manager is not None  # which shapes its plans
    manager, shapes = manager_for(device, manager), dict(shapes or {})
    options: dict[str, Any] = {"memory_limit": memory_limit, "precision": precision, "tune": tune}
    options["total_limit"] = total_limit
    entry = None if shares_pools else Entry.of(source, constants, manager.device, shapes, options)
    if entry and (content := entry.content()):
        return CachedModel(content, entry, manager, shapes, options)
    from devmem.onnx.compiling import CompiledModel, runnable
    from devmem.onnx.model import Model

    model = source if isinstance(source, Model) else runnable(entry or source, constants)
    if entry:
        entry.settle()
    return CompiledModel(model, manager, shapes, entry, scratch_manager=scratch_manager, **options)
