"""Compiled chains of image operators beside the same calls of OpenCV."""

from typing import Any

from benchmarks import vision
from benchmarks.harness import Bench
from benchmarks.vision import Case
from devmem import Tensor, ops


def run(bench: Bench) -> None:
    vision.compare_cases(bench, "Chains", _cases, modes=["compiled"])


def _cases(cv2: Any, height: int, width: int) -> dict[str, Case]:
    """OpenCV keeps its intermediate images between calls, so that it allocates nothing."""
    kept: dict[tuple[type, str], Any] = {}

    def step(name: str, function: Any, x: Any, *args: Any, **options: Any) -> Any:
        key = type(x), name
        kept[key] = function(x, *args, dst=kept.get(key), **options)
        return kept[key]

    def blur(x: Any) -> Any:
        return step("blurred", cv2.GaussianBlur, x, (5, 5), 0)

    def grey(x: Any) -> Any:
        return step("grey", cv2.cvtColor, x, cv2.COLOR_RGB2GRAY)

    def our_strength(x: Tensor) -> Tensor:
        gx, gy = (
            ops.cast(ops.minimum(abs(g), 255), "uint8") for g in ops.sobel(ops.gaussian5x5(x))
        )
        return ops.maximum(gx, gy)

    def their_strength(x: Any, out: list[Any]) -> list[Any]:
        blurred = blur(x)
        gx, gy = (step(f"g{k}", cv2.Sobel, blurred, cv2.CV_16S, 1 - k, k) for k in range(2))
        sizes = step("|gx|", cv2.convertScaleAbs, gx), step("|gy|", cv2.convertScaleAbs, gy)
        return [cv2.max(*sizes, out[0])]

    def our_unsharp(x: Tensor) -> Tensor:
        sharpened = ops.cast(x, "int16") * 2 - ops.cast(ops.gaussian5x5(x), "int16")
        return ops.cast(ops.clip(sharpened, 0, 255), "uint8")

    small = height // 3, width // 3
    return {
        "blur, gradients, strength": Case(our_strength, their_strength),
        "unsharp mask": Case(
            our_unsharp, lambda x, out: [cv2.addWeighted(x, 2, blur(x), -1, 0, out[0])]
        ),
        "grey, blur, canny": Case(
            lambda x: ops.canny(ops.gaussian5x5(ops.to_grey(x)), 50, 150),
            lambda x, out: [cv2.Canny(blur(grey(x)), 50, 150, out[0])],
            colour=True,
        ),
        "grey, blur, scale": Case(
            lambda x: ops.scale(ops.gaussian5x5(ops.to_grey(x)), small),
            lambda x, out: [cv2.resize(blur(grey(x)), small[::-1], out[0])],
            tolerance=1,
            colour=True,
        ),
    }
