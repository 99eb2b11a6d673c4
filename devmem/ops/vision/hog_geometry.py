"""The shape of a HOG descriptor."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devmem.errors import DtypeError, InvalidArgument
from devmem.ops.checks import integer, integers, one_of, positive
from devmem_shaders.kernels.vision.hog import HogBlock, HogGradient
from devmem_shaders.sizes import larger

Size = tuple[int, int]
_LARGEST = 64
"""Of a block's sides, its strides and the bins. A row of a block is unrolled in the kernel."""
_MOST_BLOCK_VALUES = 1024


@dataclass(frozen=True)
class HogGeometry:
    """Sizes are (height, width). The defaults are those of OpenCV's people detector.

    `sigma` is that of the Gaussian over a block: by default, its height plus its width, over 8.
    `norm` is "l2hys", which caps values at `clip`, "l2" or "l1".
    """

    window: Size = (128, 64)
    block: Size = (16, 16)
    block_stride: Size = (8, 8)
    cell: Size = (8, 8)
    bins: int = 9
    signed: bool = False
    gamma: bool = True
    sigma: float | None = None
    norm: str = "l2hys"
    clip: float = 0.2

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            name: integers(f"HogGeometry: {name}", getattr(self, name), 2, least=1, most=_LARGEST)
            for name in ("block", "block_stride", "cell")
        }
        checked["window"] = integers("HogGeometry: window", self.window, 2, least=1)
        checked["bins"] = integer("HogGeometry: bins", self.bins, least=1, most=_LARGEST)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        gradient_of("HogGeometry", self.gamma, self.signed)
        one_of("HogGeometry: norm", self.norm, ("l2hys", "l2", "l1"))
        positive("HogGeometry: sigma", self._sigma)
        positive("HogGeometry: clip", self.clip)
        if problem := self._size_problem():
            raise InvalidArgument(f"HogGeometry: {problem}.")

    def _size_problem(self) -> str | None:
        spare = np.subtract(self.window, self.block)
        if np.any(np.mod(self.block, self.cell)):
            return f"cells of {self.cell} do not tile the block {self.block}"
        if np.any(spare < 0):
            return f"the block {self.block} is larger than the window {self.window}"
        if np.any(spare % self.block_stride):
            return (
                f"blocks of {self.block} at the block_stride {self.block_stride} do not span "
                f"the window {self.window} exactly"
            )
        if self.block_values > _MOST_BLOCK_VALUES:
            return (
                f"a block's cells times the bins may be at most {_MOST_BLOCK_VALUES:,}, "
                f"not {self.block_values:,}"
            )
        return None

    @property
    def length(self) -> int:
        """The values in a window's descriptor."""
        return math.prod(self.blocks_in(self.window)) * self.block_values

    @property
    def block_values(self) -> int:
        return math.prod(self.block) // math.prod(self.cell) * self.bins

    def blocks_in(self, size: tuple[int, ...]) -> Size:
        return _places(size, self.block, self.block_stride)

    def windows_in(self, size: tuple[int, ...], window_stride: Size | None = None) -> Size:
        """The rows and columns of the windows that lie wholly inside an image of this size."""
        return _places(size, self.window, self.checked_stride(window_stride))

    def checked_stride(self, window_stride: Any) -> Size:
        if window_stride is None:
            return self.block_stride
        down, across = integers("HOG: window_stride", window_stride, 2, least=1)
        if down % self.block_stride[0] or across % self.block_stride[1]:
            raise InvalidArgument(
                f"HOG: window_stride must be a multiple of the block_stride {self.block_stride}, "
                f"not {window_stride}."
            )
        return down, across

    def steps(self, window_stride: Size | None) -> Size:
        """The blocks from one window to the next."""
        down, across = self.checked_stride(window_stride)
        return down // self.block_stride[0], across // self.block_stride[1]

    def cell_weights(self, axis: int) -> NDArray[np.float64]:
        """Along an axis of a block, the weight of each pixel toward each cell."""
        block, cell = self.block[axis], self.cell[axis]
        pixels = np.arange(block)[:, np.newaxis]
        tent = 1 - np.abs((pixels + 0.5) / cell - 0.5 - np.arange(block // cell))
        with np.errstate(over="ignore"):
            return np.asarray(
                np.exp(-(((pixels - block / 2) / self._sigma) ** 2) / 2) * tent.clip(0)
            )

    @property
    def gradient(self) -> HogGradient:
        return HogGradient(bool(self.gamma), bool(self.signed))

    @property
    def recipe(self) -> HogBlock:
        cell_rows = self.block[0] // self.cell[0]
        weights = tuple(map(tuple, self.cell_weights(1).tolist()))
        period, clip = self.gradient.period, float(self.clip)
        return HogBlock(self.block_stride, cell_rows, weights, self.bins, period, self.norm, clip)

    @property
    def _sigma(self) -> float:
        return sum(self.block) / 8 if self.sigma is None else self.sigma


def gradient_of(name: str, gamma: Any, signed: Any) -> HogGradient:
    return HogGradient(flag(f"{name}: gamma", gamma), flag(f"{name}: signed", signed))


def flag(what: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise DtypeError(f"{what} must be True or False, not {value!r}.")
    return bool(value)


def check_geometry(name: str, geometry: Any) -> None:
    if not isinstance(geometry, HogGeometry):
        raise DtypeError(f"{name}: the geometry must be a HogGeometry, not {geometry!r}.")


def _places(size: tuple[int, ...], part: Size, stride: Size) -> Size:
    rows, columns = (larger((size[k] - part[k]) // stride[k] + 1, 0) for k in range(2))
    return rows, columns
