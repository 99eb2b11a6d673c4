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
from devmem.graph.trees import map_tensors, tensors_in
from devmem.pickling import Recipe
from devmem.spec import Shape, Spec, whole_number
from devmem.tensor import Tensor

if importlib.util.find_spec("dask") is None:
    raise Unsupported("devmem.dask needs Dask. Install devmem with its 'dask' extra.")

import dask.array as da
from dask.array.overlap import ensure_minimum_chunksize, overlap, trim_internal
from dask.delayed import delayed

__all__ = ["map_images", "map_tiles"]

Array = NDArray[Any]
_SAMPLE_MARGIN = 16
"""How far beyond the halo the check looks."""


def map_images(program: Program, images: Any) -> Any:
    """Run a program on each image along the first axis. Each result becomes a Dask array.

    A program whose input has the rank of `images` gets batches of one, as most ONNX models want.
    """
    example = _only_input(program, images)
    batched = len(example.shape) == images.ndim
    results = program.trace(Spec((1,) * batched + images.shape[1:], images.dtype))
    if batched and any(result.shape[:1] != (1,) for result in tensors_in(results)):
        raise ShapeError("The program takes a batch, so each result must start with that axis.")
    images = images.rechunk(dict.fromkeys(range(1, images.ndim), -1))
    layouts = [Spec(x.shape if batched else (1, *x.shape), x.dtype) for x in tensors_in(results)]
    arrays = iter(_map(_run_images, program, images, [0], layouts, batched, layouts))
    return map_tensors(lambda _: next(arrays), results)


def map_tiles(
    program: Program, image: Any, halo: int, *, axes: Sequence[int] = (0, 1), check: bool = True
) -> Any:
    """Run a program on each chunk of one image, with `halo` pixels of its neighbours around it.

    The image's own edges get no halo, so the operators' borders apply there as in one whole run.
    Results must keep the image's size along `axes`. With `check`, two runs on noise in this process
    refuse a halo that is too small.
    """
    _only_input(program, image)
    halo = whole_number(halo, "halo")
    axes = sorted({whole_number(axis, "An axis") for axis in axes})
    if not axes or axes[-1] >= image.ndim:
        raise ShapeError(f"Cannot tile an image of shape {image.shape} along the axes {axes}.")
    side = 4 * (halo + _SAMPLE_MARGIN)
    shape = tuple(side if axis in axes else n for axis, n in enumerate(image.shape))
    results = program.trace(Spec(shape, image.dtype))
    layouts = [Spec(x.shape, x.dtype) for x in tensors_in(results)]
    for layout in layouts:
        if any(layout.shape[axis : axis + 1] != (side,) for axis in axes):
            raise ShapeError(
                f"Tiles must keep their size along the axes {axes}, but the program makes "
                f"{layout.shape} of {shape}."
            )
    if check:
        _check_halo(program, Spec(shape, image.dtype), axes, halo)
    chunks = [
        ensure_minimum_chunksize(min(halo, sum(sizes)), sizes) if axis in axes else -1
        for axis, sizes in enumerate(image.chunks)
    ]
    image = image.rechunk(chunks)
    depth = {axis: halo if image.numblocks[axis] > 1 else 0 for axis in axes}
    tiles = overlap(image, depth, "none")
    arrays = iter(_map(_run_tile, program, tiles, axes, layouts))
    return map_tensors(lambda _: trim_internal(next(arrays), depth, "none"), results)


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
    # As a task of its own, the recipe and its weights reach each worker once.
    shared = delayed(recipe, name=f"program-{recipe.digest}", traverse=False)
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


def _check_halo(program: Program, spec: Spec, axes: Sequence[int], halo: int) -> None:
    """Move a window by one pixel into other noise. Beyond the halo, its results must not change."""

    def window(start: int, stop: int) -> tuple[slice, ...]:
        return tuple(slice(start, stop) if k in axes else slice(None) for k in range(axes[-1] + 1))

    first, second = _noise((2, *spec.shape), spec.dtype)
    start, stop = _SAMPLE_MARGIN, spec.shape[axes[0]] - _SAMPLE_MARGIN
    second[window(start + 1, stop + 1)] = first[window(start, stop)]
    pairs = list(zip(_run(program, first), _run(program, second), strict=True))

    def suffices(n: int) -> bool:
        here, there = window(start + n, stop - n), window(start + n + 1, stop - n + 1)
        return all(_agree(a[here], b[there]) for a, b in pairs)

    if not suffices(halo):
        needed = next(filter(suffices, range(halo, (stop - start) // 2)), None)
        if needed is None:
            raise InvalidArgument(
                f"A halo of {halo} is too small by far, or the program's results depend on "
                "position or on the whole image. Tiles would differ from one whole run."
            )
        raise InvalidArgument(f"A halo of {halo} is too small: the program reads {needed} pixels.")


def _noise(shape: Shape, dtype: np.dtype[Any]) -> Array:
    rng = np.random.default_rng(0)
    noise = rng.random(shape) if dtype.kind == "f" else rng.integers(0, 256, shape)
    return (noise % 2 if dtype.kind == "b" else noise).astype(dtype)


def _agree(a: Array, b: Array) -> bool:
    if a.dtype.kind != "f":
        return np.array_equal(a, b)
    # Sums round differently at other places in a kernel's tile.
    scale = float(np.abs(a[np.isfinite(a)]).max(initial=0))
    tolerance = scale * max(1e-4, 2 * float(np.finfo(a.dtype).eps))
    return np.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True)
