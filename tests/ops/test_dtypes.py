"""Every dtype, and every empty axis, through the operators that take them."""

import numpy as np
import pytest

from devmem import ops
from devmem_conformance.cases._common import sample

DTYPES = ["bool", "int8", "uint16", "uint32", "int64", "uint64", "float16"]
MOVES = {
    "transpose": (lambda x: ops.transpose(x, (2, 0, 1)), lambda x: x.transpose(2, 0, 1)),
    "pad": (lambda x: ops.pad(x, (3, 2), value=1), lambda x: np.pad(x, (3, 2), constant_values=1)),
    "tile": (lambda x: ops.tile(x[::-1], 2), lambda x: np.tile(x[::-1], 2)),
    "resize": (lambda x: ops.resize(x, scales=[2]), lambda x: x.repeat(2, -1)),
    "gather": (
        lambda x: ops.gather(x, np.arange(x.shape[2])[::-2], 2),
        lambda x: x[..., ::-2],
    ),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("move", MOVES)
def test_elements_move_unchanged(cpu, move, dtype):
    function, reference = MOVES[move]
    x = sample(np.random.default_rng(0), (2, 3, 19), dtype)
    np.testing.assert_array_equal(function(cpu.tensor(x)).numpy(), reference(x), strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_extremes_are_exact(cpu, dtype):
    x = sample(np.random.default_rng(0), (5, 19), dtype)
    np.testing.assert_array_equal(ops.min(cpu.tensor(x), 1).numpy(), x.min(1), strict=True)
    np.testing.assert_array_equal(ops.max(cpu.tensor(x), 0).numpy(), x.max(0), strict=True)


OF_EMPTY = MOVES | {
    "sum": (lambda x: ops.sum(x, (0, 2)), lambda x: x.sum((0, 2))),
    "prod": (lambda x: ops.prod(x, 1), lambda x: x.prod(1)),
    "cumsum": (lambda x: ops.cumsum(x, 1, exclusive=True), lambda x: x),
    "layer_norm": (lambda x: ops.layer_norm(x, axis=1), lambda x: x),
    "concat": (lambda x: ops.concat([x, x], 1), lambda x: np.concatenate([x, x], 1)),
    "reshape": (lambda x: x.reshape(0, 5), lambda x: x.reshape(0, 5)),
    "matmul": (lambda x: x @ ops.transpose(x, (0, 2, 1)), lambda x: x @ x.mT),
    "one row": (lambda x: x[:, :1] @ ops.transpose(x, (0, 2, 1)), lambda x: x[:, :1] @ x.mT),
}


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)], ids=str)
@pytest.mark.parametrize("name", OF_EMPTY)
def test_empty_tensors_follow_numpy(cpu, name, shape):
    function, reference = OF_EMPTY[name]
    x = np.zeros(shape, np.float32)
    np.testing.assert_array_equal(function(cpu.tensor(x)).numpy(), reference(x), strict=True)
