"""Maps a program over Dask arrays. Each worker compiles it once, on its own default device."""

from __future__ import annotations

import importlib.util
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devmem.errors import DtypeError, InvalidArgument, ShapeError, Unsupported
from devmem.graph.program import Program
from devmem.graph.tracing import Graph
from devmem.graph.trees import map_tensors, tensors_in
from devmem.halos import Halo, derive, too_small, try_on_noise
from devmem.pickling import Recipe
from devmem.spec import Spec, whole_number
from devmem.tensor import Tensor
from devmem_shaders.sizes import ceil_divide, round_up

if importlib.util.find_spec("dask") is None:
    raise Unsupported("devmem.dask needs Dask. Install devmem with its 'dask' extra.")

import dask.array as da
from dask.array.overlap import ensure_minimum_chunksize, overlap, trim_internal
from dask.delayed import delayed

__all__ = ["map_images", "map_tiles"]

Array = NDArray[Any]
_SAMPLE_SIDE = 384
"""Of the tile that is traced. The usual products of strides divide it."""


def map_images(program: Program, images: Any) -> Any:
    """Run a program on each image along the first axis. Each result becomes a Dask array.

    A program whose input has the rank of `images` gets batches of one, as most ONNX models want.
    """
    example = _only_input(program, images)
    batched = len(example.shape) == images.ndim
    results = program.trace(Spec((1,) * batched + images.shape[1:], images.dtype)).results
    if batched and any(result.shape[:1] != (1,) for result in tensors_in(results)):
        raise ShapeError("The program takes a batch, so each result must start with that axis.")
    images = images.rechunk(dict.fromkeys(range(1, images.ndim), -1))
    layouts = [Spec(x.shape if batched else (1, *x.shape), x.dtype) for x in tensors_in(results)]
    arrays = iter(_map(_run_images, program, images, [0], layouts, batched, layouts))
    return map_tensors(lambda _: next(arrays), results)


def map_tiles(
    program: Program,
    image: Any,
    halo: int | None = None,
    *,
    axes: Sequence[int] = (0, 1),
    check: bool = True,
) -> Any:
    """Run a program on each chunk of one image, with enough of its neighbours' pixels around it.

    The image's own edges get no halo, so the operators' borders apply there as in one whole run.
    Results must keep the image's size along `axes`. The halo follows from the program's operators.
    Give `halo` where it cannot, as for a kernel of your own. `check` refuses one that is too small.
    """
    _only_input(program, image)
    halo = None if halo is None else whole_number(halo, "halo")
    axes = sorted({whole_number(axis, "An axis") for axis in axes})
    if not axes or axes[-1] >= image.ndim:
        raise ShapeError(f"Cannot tile an image of shape {image.shape} along the axes {axes}.")
    side = _SAMPLE_SIDE if len(axes) <= 2 else _SAMPLE_SIDE // 4
    graphs = [_trace_tile(program, image, axes, n) for n in (side, 2 * side)]
    if halo is not None and not check:
        needs = dict.fromkeys(axes, Halo(halo))
    else:
        needs = _halos(program, graphs, axes, halo)
    image = image.rechunk(
        [_chunks(sizes, needs[k]) if k in axes else -1 for k, sizes in enumerate(image.chunks)]
    )
    depth = {
        k: round_up(x.pixels, x.period) if image.numblocks[k] > 1 else 0 for k, x in needs.items()
    }
    results = graphs[0].results
    layouts = [Spec(x.shape, x.dtype) for x in tensors_in(results)]
    arrays = iter(_map(_run_tile, program, overlap(image, depth, "none"), axes, layouts))
    return map_tensors(lambda _: trim_internal(next(arrays), depth, "none"), results)


def _trace_tile(program: Program, image: Any, axes: Sequence[int], side: int) -> Graph:
    shape = tuple(side if axis in axes else n for axis, n in enumerate(image.shape))
    graph = program.trace(Spec(shape, image.dtype))
    for result in tensors_in(graph.results):
        if any(result.shape[axis : axis + 1] != (side,) for axis in axes):
            raise ShapeError(
                f"Tiles must keep their size along the axes {axes}, but the program makes "
                f"{result.shape} of {shape}."
            )
    return graph


def _halos(
    program: Program, graphs: list[Graph], axes: Sequence[int], given: int | None
) -> dict[int, Halo]:
    small, large = graphs
    try:
        needs = {axis: derive(small, large, axis) for axis in axes}
    except Unsupported:
        if given is None:
            raise
        try_on_noise(program, Spec(small.inputs[0].shape, small.inputs[0].dtype), axes, given)
        return dict.fromkeys(axes, Halo(given))
    if given is not None and given < (needed := max(need.pixels for need in needs.values())):
        raise too_small(given, needed)
    return {axis: need._replace(pixels=given or need.pixels) for axis, need in needs.items()}


def _chunks(sizes: Sequence[int], halo: Halo) -> tuple[int, ...]:
    """Near these sizes, but whole periods, and long enough."""
    periods, rest = divmod(sum(sizes), halo.period)
    if rest:
        raise ShapeError(
            f"The program's strides need a multiple of {halo.period} pixels along each tiled axis, "
            f"not {sum(sizes)}. Pad the image with `dask.array.pad`."
        )
    counts = np.diff(np.cumsum([0, *sizes]) // halo.period).tolist()
    least = min(ceil_divide(max(halo.pixels, halo.travel), halo.period) + 1, periods)
    return tuple(count * halo.period for count in ensure_minimum_chunksize(least, counts))


def _only_input(program: Program, array: Any) -> Spec:
    if not isinstance(program, Program) or not isinstance(array, da.Array):
        raise DtypeError(
            f"Expected a program and a Dask array, not {type(program).__name__} and "
            f"{type(array).__name__}. Use `devmem.compile` and `dask.array.from_array`."
        )
    if len(program.inputs) != 1:
        raise InvalidArgument(f"The program must have one input, not {len(program.inputs)}.")
    if not array.ndim or np.isnan(array.size):
        raise ShapeError("The array needs an axis, and known sizes (`compute_chunk_sizes`).")
    return next(iter(program.inputs.values()))


def _map(
    task: Callable[..., list[Array]],
    program: Program,
    source: Any,
    axes: Sequence[int],
    layouts: list[Spec],
    *arguments: Any,
) -> list[Any]:
    """Run `task` once for each chunk. Its results follow the chunks along `axes`."""
    recipe = Recipe.of(program)
    # As a task of its own, the recipe and its weights reach each worker once. Jobs do not share
    # that task: one's restriction to a worker would hold up the others after that worker has gone.
    shared = delayed(recipe, pure=False, traverse=False)
    literals = [item for argument in (shared, *arguments) for item in (argument, None)]
    index, meta = tuple(range(source.ndim)), np.empty((0,) * len(axes), object)
    lists = da.blockwise(task, axes, source, index, *literals, concatenate=True, meta=meta)
    arrays = []
    for number, layout in enumerate(layouts):
        others: Mapping[int, int] = {k: n for k, n in enumerate(layout.shape) if k not in axes}
        index = tuple(range(len(layout.shape)))
        meta = np.empty((0,) * len(index), layout.dtype)
        pick = operator.itemgetter(number)
        arrays.append(da.blockwise(pick, index, lists, axes, new_axes=others, meta=meta))
    return arrays


def _run(program: Program, image: Array) -> list[Array]:
    return [Tensor.numpy(result) for result in tensors_in(program(image))]


def _run_tile(tile: Array, recipe: Recipe) -> list[Array]:
    return _run(recipe.program(), tile)


def _run_images(images: Array, recipe: Recipe, batched: bool, layouts: list[Spec]) -> list[Array]:
    program = recipe.program()
    stacks = [np.empty((len(images), *x.shape[1:]), x.dtype) for x in layouts]
    for number, image in enumerate(images):
        results = _run(program, image[np.newaxis] if batched else image)
        for stack, result in zip(stacks, results, strict=True):
            stack[number : number + 1] = result
    return stacks
