"""The quick way from a shape to a new tensor agrees with NumPy, and refuses what `Spec` does."""

import numpy as np
import pytest

from devmem.errors import LimitExceeded, ShapeError


@pytest.mark.parametrize("shape", [(), 5, (1,), (3, 1, 4), (2, 0, 3), (True, 6), (1,) * 8, [2, 3]])
def test_a_new_tensor_is_dense_and_named(cpu, shape):
    with cpu.reopen() as device:
        tensor = device.empty(shape, "int16")
        array = np.empty(np.array(shape, int), "int16")
        assert (repr(tensor.shape), tensor.region.nbytes) == (repr(array.shape), array.nbytes)
        if array.size:
            steps = zip(array.shape, array.strides, strict=True)
            assert tensor.strides == tuple(step // 2 * (n > 1) for n, step in steps)
        assert device.holders()[0].name.startswith(f"tensor int16{list(array.shape)}")


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        ((-2, -3), ShapeError),
        ((2.0, 3), ShapeError),
        ((1,) * 9, LimitExceeded),
        ((1 << 16, 1 << 16), LimitExceeded),
        ((1 << 16, 0, 1 << 16), LimitExceeded),
    ],
)
def test_a_bad_shape_is_refused(cpu, shape, error):
    with pytest.raises(error):
        cpu.empty(shape)
