"""Image operators beside OpenCV, on an enlarged photo that is already on the device."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import devmem
from benchmarks.harness import Bench, NotMeasured, Run, WrongResult, close_to
from devmem import ops
from devmem.demo import photos

SIZES = {"480p": (480, 640), "1080p": (1080, 1920), "4K": (2160, 3840)}
_SHARPEN = np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]], np.int16)
_DENSE = np.random.default_rng(0).integers(-8, 24, (9, 9), np.int16)
_UMAT_OUTLIERS = 1e-3
"""OpenCV's OpenCL results differ from its own CPU results. This share may be off by over 1."""


class Case(NamedTuple):
    ours: Callable[[devmem.Tensor], Any]
    theirs: Callable[[Any, list[Any]], list[Any]]
    """Takes the image and the last call's results, whose memory it uses again."""
    tolerance: int = 0
    colour: bool = False
    signed: bool = False


def run(bench: Bench) -> None:
    compare_cases(bench, "Vision", _cases, modes=["eager", "compiled"])


def compare_cases(
    bench: Bench, title: str, cases: Callable[[Any, int, int], dict[str, Case]], modes: list[str]
) -> None:
    import cv2

    cv2.setNumThreads(bench.threads)
    photo = np.asarray(photos.sample("astronaut"))
    for device in bench.devices:
        tables = {mode: bench.table(f"{title}, {mode}", device) for mode in modes}
        for label, size in SIZES.items():
            colour = cv2.resize(photo, size[::-1], interpolation=cv2.INTER_CUBIC)
            grey = cv2.cvtColor(colour, cv2.COLOR_RGB2GRAY)
            for name, case in cases(cv2, *size).items():
                if not bench.wants(f"{name} {label}"):
                    continue
                image = colour if case.colour else grey
                if case.signed:
                    image = (image.astype(np.int16) - 128) * 8  # the range of a 3x3 Sobel's results
                expected = case.theirs(image, [None] * 3)
                on_opencl = device.backend == "opencl"
                peer = partial(_umat, device.name) if on_opencl else _opencv
                for mode, table in tables.items():
                    table.compare(
                        f"{name} {label}",
                        ours=partial(_devmem, case, image, device, mode),
                        peers={
                            "OpenCV UMat" if on_opencl else "OpenCV": partial(peer, case, image)
                        },
                        check=partial(_check, expected, case.tolerance),
                    )


def _cases(cv2: Any, height: int, width: int) -> dict[str, Case]:
    def gradients(ours: Any, theirs: Any, depth: int, **options: int) -> Case:
        return Case(
            ours, lambda x, out: [theirs(x, depth, 1 - k, k, out[k], **options) for k in range(2)]
        )

    def convolve(kernel: NDArray[np.int16]) -> Case:
        taps = (kernel / kernel.sum()).astype(np.float32)
        return Case(
            lambda x: ops.convolve(x, kernel), lambda x, out: [cv2.filter2D(x, -1, taps, out[0])], 1
        )

    def scale(interpolation: str, flag: int, factor: float | None, colour: bool = False) -> Case:
        size = (round(height * factor), round(width * factor)) if factor else (224, 224)
        return Case(
            lambda x: ops.scale(x, size, interpolation),
            lambda x, out: [cv2.resize(x, size[::-1], out[0], interpolation=flag)],
            int(interpolation != "nearest"),
            colour,
        )

    def pyramid(x: Any, out: list[Any]) -> list[Any]:
        return [x := cv2.pyrDown(x, out[level]) for level in range(3)]

    gaussian = Case(ops.gaussian5x5, lambda x, out: [cv2.GaussianBlur(x, (5, 5), 0, out[0])])
    cases = {
        "gaussian5x5": gaussian,
        "gaussian5x5 colour": gaussian._replace(colour=True),
        "pyramid of 4": Case(lambda x: ops.gaussian_pyramid(x, 4)[1:], pyramid),
        "sobel 3": gradients(ops.sobel, cv2.Sobel, cv2.CV_16S, ksize=3),
        "sobel 5": gradients(lambda x: ops.sobel(x, 5), cv2.Sobel, cv2.CV_16S, ksize=5),
        "sobel 7": gradients(lambda x: ops.sobel(x, 7), cv2.Sobel, cv2.CV_32F, ksize=7),
        "scharr": gradients(ops.scharr, cv2.Scharr, cv2.CV_16S),
        "convolve 3x3": convolve(_SHARPEN),
        "convolve 9x9": convolve(_DENSE),
        "scale nearest 2/3": scale("nearest", cv2.INTER_NEAREST, 2 / 3),
        "scale bilinear 2/3": scale("bilinear", cv2.INTER_LINEAR, 2 / 3),
        "scale bilinear 2/3 colour": scale("bilinear", cv2.INTER_LINEAR, 2 / 3, colour=True),
        "scale bilinear 3/2": scale("bilinear", cv2.INTER_LINEAR, 3 / 2),
        "scale bilinear to 224 colour": scale("bilinear", cv2.INTER_LINEAR, None, colour=True),
        "scale area 1/2": scale("area", cv2.INTER_AREA, 1 / 2),
        "scale area 2/3": scale("area", cv2.INTER_AREA, 2 / 3),
        "scale area 1/4": scale("area", cv2.INTER_AREA, 1 / 4),
        "canny": Case(
            lambda x: ops.canny(x, 50, 150), lambda x, out: [cv2.Canny(x, 50, 150, out[0])]
        ),
        "to_grey": Case(
            ops.to_grey, lambda x, out: [cv2.cvtColor(x, cv2.COLOR_RGB2GRAY, out[0])], colour=True
        ),
    }
    scales = {name: case for name, case in cases.items() if name.startswith("scale")}
    return cases | {f"int16 {name}": case._replace(signed=True) for name, case in scales.items()}


def _devmem(case: Case, image: NDArray[np.uint8], device: devmem.Device, mode: str) -> Run:
    x = device.tensor(image)
    function = case.ours if mode == "eager" else devmem.compile(case.ours, image, device=device)

    def call() -> Any:
        results = function(x)
        device.synchronize()
        return results

    return call


def _opencv(case: Case, image: Any) -> Run:
    return partial(case.theirs, image, case.theirs(image, [None] * 3))


def require_opencl(device_name: str) -> None:
    """Make OpenCV run its UMat calls on this device."""
    import cv2

    os.environ.setdefault("OPENCV_OPENCL_DEVICE", f":ALL:{device_name}")
    if not cv2.ocl.useOpenCL() or cv2.ocl.Device.getDefault().name() != device_name:
        raise NotMeasured(f"OpenCV does not run on {device_name}")


def _umat(device_name: str, case: Case, image: NDArray[np.uint8]) -> Run:
    import cv2

    require_opencl(device_name)
    enqueue = _opencv(case, cv2.UMat(image))

    def call() -> Any:
        results = enqueue()
        cv2.ocl.finish()
        return results

    return call


def _check(expected: list[NDArray[Any]], tolerance: int, results: Any) -> None:
    results = [results] if isinstance(results, devmem.Tensor) else results
    for result, reference in zip(results, expected, strict=True):
        if isinstance(result, devmem.Tensor | np.ndarray):
            close_to(reference, tolerance)(result)
        elif (np.abs(result.get() - reference.astype(np.float32)) > 1).mean() > _UMAT_OUTLIERS:
            raise WrongResult("too far from OpenCV's result on the CPU")
