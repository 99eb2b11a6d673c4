"""`devmem run`: an ONNX model or a saved program on pictures or .npy files."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

import devmem
from devmem.cli._commands import add_command
from devmem.cli._models import is_saved
from devmem.errors import InvalidArgument, ShapeError
from devmem.runtime.trees import tensors_in

if TYPE_CHECKING:
    from devmem.onnx.interface import Input
    from devmem.runtime.program import BuiltProgram

_SHOWN_CLASSES = 5


def register(commands: Any) -> None:
    summary = "run an ONNX model or a saved program on pictures or .npy files"
    parser = add_command(commands, "run", summary, run)
    parser.add_argument("model", metavar="MODEL", type=Path)
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="*", help="FILE in the model's order, or NAME=FILE"
    )
    parser.add_argument("--device", help="default: a GPU if there is one, else cpu")
    parser.add_argument("--precision", choices=("float32", "float16"), help="default: float32")
    parser.add_argument(
        "--memory-limit", type=int, metavar="N", help="keep the pool within N bytes"
    )
    parser.add_argument(
        "--total-limit", type=int, metavar="N", help="hold at most N bytes, and stream the weights"
    )
    parser.add_argument(
        "--pixels",
        choices=("imagenet", "unit", "raw"),
        default="imagenet",
        help="scale a picture by ImageNet's mean and deviation (default), to 0..1, or not at all",
    )
    parser.add_argument(
        "--labels", metavar="FILE", help="class names, one on each line; 'imagenet' downloads them"
    )
    parser.add_argument("-o", "--output", metavar="FILE.npz", type=Path, help="save all results")


def run(options: argparse.Namespace) -> None:
    program, arrays = (_saved if is_saved(options.model) else _compiled)(options)
    tensors = tensors_in(program(**arrays))
    names = program.attributes().get("outputs") or map(str, range(len(tensors)))
    results: dict[str, Any] = {name: x.numpy() for name, x in zip(names, tensors, strict=True)}
    labels = _labels(options.labels)
    print(f"Ran on {program.device.id} in a pool of {program.memory.pool_bytes:,} bytes.")
    for name, result in results.items():
        print(f"{name}: {result.dtype}{list(result.shape)}", *_summary(result, labels), sep="\n")
    if options.output:
        _save(options.output, results)


def _compiled(options: argparse.Namespace) -> tuple[BuiltProgram, dict[str, NDArray[Any]]]:
    from devmem.onnx import load
    from devmem.onnx.interface import UnknownRank

    settings = {"precision": options.precision or "float32", "memory_limit": options.memory_limit}
    settings["total_limit"] = options.total_limit
    try:
        program = load(options.model, options.device, **settings)
    except UnknownRank:
        from devmem.onnx.compiling import runnable

        arrays = _arrays(options, (model := runnable(options.model)).inputs)
        shapes = {name: array.shape for name, array in arrays.items()}
        return load(model, options.device, shapes=shapes, **settings), arrays
    return program, _arrays(options, program.declared)


def _saved(options: argparse.Namespace) -> tuple[BuiltProgram, dict[str, NDArray[Any]]]:
    if options.precision or options.memory_limit is not None:
        raise InvalidArgument("A saved program keeps the precision and the limit of its build.")
    program = devmem.load(options.model, options.device, total_limit=options.total_limit)
    declared = {}
    for name, spec in program.inputs.items():
        free = dict(spec.ranges)
        shape = tuple("?" if axis in free else n for axis, n in enumerate(spec.shape))
        declared[name] = SimpleNamespace(dtype=spec.dtype, shape=shape)
    return program, _arrays(options, declared)


def _arrays(options: argparse.Namespace, declared: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    files = _files(options.inputs, declared)
    return {name: _read(path, name, declared[name], options.pixels) for name, path in files.items()}


def _save(path: Path, results: Mapping[str, NDArray[Any]]) -> None:
    """`np.savez` would take results named "file" or "allow_pickle" for its own parameters."""
    with ZipFile(path if path.suffix == ".npz" else f"{path}.npz", "w") as archive:
        for name, result in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, result)


def _files(arguments: Sequence[str], declared: Mapping[str, Input]) -> dict[str, Path]:
    named, unnamed = {}, []
    for argument in arguments:
        name, equals, path = argument.partition("=")
        if equals and name in declared:
            named[name] = Path(path)
        else:
            unnamed.append(Path(argument))
    if len(arguments) != len(declared) or len(named) + len(unnamed) != len(declared):
        raise InvalidArgument(f"Give one file for each of the inputs: {', '.join(declared)}.")
    return named | dict(zip([name for name in declared if name not in named], unnamed, strict=True))


def _read(path: Path, name: str, declared: Input, pixels: str) -> NDArray[Any]:
    if path.suffix.lower() != ".npy":
        return _picture(path, name, declared, pixels)
    try:
        array = np.asarray(np.lib.format.open_memmap(path, "r"))
    except (ValueError, EOFError) as error:
        raise InvalidArgument(f"Cannot read {path} as an array: {error}") from error
    # NumPy saves f64 and i64 unless it is told otherwise.
    if array.dtype.kind in "iub" or array.dtype.kind == declared.dtype.kind == "f":
        with np.errstate(over="ignore"):
            converted = array.astype(declared.dtype)
        # Floats may round, but not overflow.
        kept = np.isfinite if array.dtype.kind == "f" else np.asarray
        if np.array_equal(kept(converted), kept(array)):
            return converted
    raise InvalidArgument(
        f"Input {name} is {declared.dtype}, which cannot hold {path}'s {array.dtype} values."
    )


def _picture(path: Path, name: str, declared: Input, pixels: str) -> NDArray[Any]:
    """One grey or RGB picture, NCHW or NHWC. It is cropped to a size that the model fixes."""
    shape = declared.shape or ()
    axis = next((k for k in (1, 3) if len(shape) == 4 and shape[k] in (1, 3)), None)
    if axis is None:
        raise ShapeError(
            f"Input {name} has the shape {shape}, which is no picture. Use a .npy file."
        )
    try:
        from PIL import Image, ImageOps

        from devmem.demo import photos
    except ImportError as error:
        raise InvalidArgument("Reading pictures needs Pillow: `pip install pillow`.") from error

    photo = photos.load(path).convert("RGB" if shape[axis] == 3 else "L")
    sides = zip(shape[2:] if axis == 1 else shape[1:3], (photo.height, photo.width), strict=True)
    free = photos.CROP if pixels == "imagenet" else None
    height, width = (side if isinstance(side, int) else free or own for side, own in sides)
    margin = (1 - photos.CROP / photos.SHORT_SIDE) / 2 if pixels == "imagenet" else 0
    fitted = ImageOps.fit(photo, (width, height), Image.Resampling.BICUBIC, margin)
    values: NDArray[Any] = np.atleast_3d(np.asarray(fitted))
    if declared.dtype.kind == "f" and pixels != "raw":
        values = values / 255
        if pixels == "imagenet" and shape[axis] == 3:
            values = (values - photos.MEAN) / photos.DEVIATION
    elif not np.can_cast(np.uint8, declared.dtype):
        raise InvalidArgument(f"Input {name} is {declared.dtype}, which cannot hold pixels.")
    return np.moveaxis(values[np.newaxis], 3, axis).astype(declared.dtype)


def _labels(source: str | None) -> list[str]:
    if source == "imagenet":
        from devmem.demo import networks

        return networks.labels()
    if source is None:
        return []
    from charset_normalizer import from_path

    text = from_path(source).best()
    if text is None:
        raise InvalidArgument(f"{source} is not text. Give one class name on each line.")
    return str(text).splitlines()


def _summary(result: NDArray[Any], labels: Sequence[str]) -> list[str]:
    """The largest scores of a single row, or else the first and last values."""
    if result.ndim < 2 or result.shape[1] != result.size or result.size <= _SHOWN_CLASSES:
        return [np.array2string(result, threshold=24, edgeitems=2)]
    if labels and len(labels) != result.size:
        raise InvalidArgument(f"There are {len(labels)} labels for {result.size} classes.")
    scores = result.ravel().astype(np.float64)
    return [
        f"{k:6} {scores[k]:10.4f}  {labels[k] if labels else ''}".rstrip()
        for k in np.argsort(-scores, kind="stable")[:_SHOWN_CLASSES]
    ]
