"""Seeded random shapes, options and memory layouts, against ONNX Runtime and NumPy.

The CPU plays three kinds of processor, so that each schedule runs without its hardware.
"""

from functools import partial

import numpy as np
import pytest

import devmem
from benchmarks.operators import Case, onnx_runtime
from devmem import ops

ROUNDS = 3
TARGETS = {
    "host": {},
    "narrow vectors": {"vector_bytes": 16, "registers": 16, "units": 1},
    "gpu": {"lockstep": 32, "vector_bytes": 16, "bindings": 4, "loop_budget": 65_000},
}


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def ints(self, low, high, count=None):
        return self.rng.integers(low, high, count, endpoint=True).tolist()

    def shape(self, rank):
        shape = [self.one(1, 2, 3, 4, 5, 8) for _ in range(rank)]
        shape[self.ints(0, rank - 1)] = self.one(7, 16, 17, 33, 64, 150, 700)
        return shape

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def tensor(self):
        return self.normal(*self.shape(self.ints(1, 4)))

    def axis(self, x):
        return self.ints(-x.ndim, x.ndim - 1)

    def image(self, channels=None, rank=2):
        extents = [*self.ints(7, 10, rank - 1), self.one(7, 16, 19, 70)]
        return self.normal(self.ints(1, 2), channels or self.one(1, 3, 16, 21), *extents)


def by_peer(onnx_type, inputs, *constants, **attributes):
    return onnx_runtime(Case(onnx_type, None, onnx_type, inputs, constants, attributes), 1)()


def reduction(draw):
    x, name = draw.tensor(), draw.one("sum", "mean", "max", "min")
    axes = tuple(draw.rng.permutation(x.ndim)[: draw.ints(0, x.ndim)].tolist())
    options = {"axis": axes, "keepdims": draw.one(False, True)}
    expected = getattr(np, name)(x.astype(np.float64), **options)
    return partial(getattr(ops, name), **options), [x], expected


def position(draw):
    x, name, last = np.round(draw.tensor()), draw.one("ArgMax", "ArgMin"), draw.one(0, 1)
    options = {"axis": draw.axis(x), "keepdims": draw.one(0, 1)}
    expected = by_peer(name, [x], select_last_index=last, **options)
    return partial(getattr(ops, name.lower()), last=last, **options), [x], expected


def running_sum(draw):
    x = draw.tensor()
    axis, options = draw.axis(x), {"exclusive": draw.one(0, 1), "reverse": draw.one(0, 1)}
    return partial(ops.cumsum, axis=axis, **options), [x], by_peer("CumSum", [x], axis, **options)


def normalization(draw):
    x = draw.tensor()
    axis = draw.axis(x)
    function, onnx_type, constants = draw.one(
        (ops.softmax, "Softmax", []),
        (ops.log_softmax, "LogSoftmax", []),
        (ops.l2_normalize, "LpNormalization", []),
        (ops.layer_norm, "LayerNormalization", list(draw.normal(2, *x.shape[axis:]))),
    )
    expected = by_peer(onnx_type, [x], *constants, axis=axis)
    return lambda x: function(x, *constants, axis=axis), [x], expected


def response_norm(draw):
    x, size = draw.image(), draw.one(1, 3, 5, 19)
    expected = by_peer("LRN", [x], size=size, alpha=0.5, beta=0.6, bias=1.5)
    return partial(ops.local_response_norm, size=size, alpha=0.5, beta=0.6, bias=1.5), [x], expected


def pooling(draw):
    rank = draw.one(1, 2, 2, 3)
    x, size = draw.image(rank=rank), draw.ints(1, 4, rank)
    options = {
        "strides": draw.ints(1, draw.one(2, 5), rank),
        "pads": [draw.ints(0, (n - 1) // 2) for n in size * 2],
        "dilations": draw.ints(1, draw.one(1, 2), rank),
        "ceil_mode": draw.one(0, 1),
    }
    function, onnx_type = draw.one((ops.max_pool, "MaxPool"), (ops.average_pool, "AveragePool"))
    if onnx_type == "AveragePool":
        options["count_include_pad"] = draw.one(0, 1)
    expected = by_peer(onnx_type, [x], kernel_shape=size, **options)
    return partial(function, size=size, **options), [x], expected


def grouped_convolution(draw):
    groups, depth, filters = draw.one(1, 2, 5, 19), draw.one(1, 1, 2, 3, 8), draw.one(1, 1, 2, 3, 8)
    x, w = draw.image(groups * depth), draw.normal(groups * filters, depth, *draw.ints(1, 4, 2))
    bias = draw.one(None, draw.normal(len(w)))
    options = {
        "strides": draw.ints(1, draw.one(2, 5), 2),
        "pads": draw.ints(0, 5, 4),
        "dilations": draw.ints(1, 2, 2),
    }
    expected = by_peer("Conv", [x], w, bias, group=groups, **options)
    return partial(ops.conv2d, w=w, bias=bias, groups=groups, **options), [x], expected


def transposed_convolution(draw):
    groups, depth, filters = draw.one(1, 3), draw.one(1, 5), draw.one(1, 2, 19)
    x, w = draw.image(groups * depth), draw.normal(groups * depth, filters, *draw.ints(1, 4, 2))
    bias, strides = draw.one(None, draw.normal(groups * filters)), draw.ints(1, 3, 2)
    options = {
        "strides": strides,
        "pads": draw.ints(0, 3, 4),
        "dilations": draw.ints(1, 3, 2),
        "output_padding": [draw.ints(0, stride - 1) for stride in strides],
    }
    expected = by_peer("ConvTranspose", [x], w, bias, group=groups, **options)
    return partial(ops.conv_transpose2d, w=w, bias=bias, groups=groups, **options), [x], expected


def product(draw):
    batch, (rows, depth, columns) = draw.ints(1, 3, 2), draw.shape(3)
    left, right = ([draw.one(1, n) for n in batch][draw.ints(0, 2) :] for _ in range(2))
    a = draw.normal(*draw.one([depth], *[[*left, rows, depth]] * 3))
    b = draw.normal(*draw.one([depth], *[[*right, depth, columns]] * 3))
    return ops.matmul, [a, b], a.astype(np.float64) @ b


def resizing(draw):
    x = draw.image()
    mode = draw.one("nearest", "linear", "cubic")
    coordinates = draw.one("half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric")
    options = {"mode": mode}
    if mode == "nearest":
        options["nearest_mode"] = draw.one(
            "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
        coordinates = draw.one("half_pixel", "asymmetric")  # which f32 computes exactly here
        sizes = [n * draw.one(1, 2, 4) for n in x.shape[2:]]
    else:
        options["antialias"] = draw.one(0, 1)
        options["exclude_outside"] = int(mode == "cubic" and draw.one(0, 1))
        sizes = draw.ints(2, 40, 2)
    expected = by_peer(
        "Resize", [x], None, None, [*x.shape[:2], *sizes],
        coordinate_transformation_mode=coordinates, **options,
    )  # fmt: skip
    return partial(ops.resize, sizes=sizes, coordinates=coordinates, **options), [x], expected


def padding(draw):
    x, mode = draw.tensor(), draw.one("constant", "reflect", "edge", "wrap")
    widths = [draw.one((0, 0), draw.ints(0, 3, 2), draw.ints(0, 40 // x.ndim, 2)) for _ in x.shape]
    return partial(ops.pad, pad_width=widths, mode=mode), [x], np.pad(x, widths, mode)


def gathering(draw):
    x = draw.tensor()
    axis = draw.axis(x)
    if draw.one(False, True):
        shape = [draw.ints(1, 20) if k == axis % x.ndim else n for k, n in enumerate(x.shape)]
        function, reference = ops.gather_elements, np.take_along_axis
    else:
        shape, function, reference = draw.ints(1, 6, draw.ints(0, 2)), ops.gather, np.take
    indices = draw.rng.integers(-x.shape[axis], x.shape[axis], shape)
    return partial(function, axis=axis), [x, indices], reference(x, indices, axis)


def slicing_and_joining(draw):
    x = draw.tensor()
    axis = draw.axis(x)
    key = tuple(
        slice(*draw.one((None, None), draw.ints(-9, 9, 2)), draw.one(1, 1, 2, -1)) for _ in x.shape
    )
    expected = np.concatenate([x[key], -x[key]], axis)
    return lambda x: ops.concat([x[key], -x[key]], axis), [x], expected


PROBLEMS = [
    reduction, position, running_sum, normalization, response_norm, pooling, grouped_convolution,
    transposed_convolution, product, resizing, padding, gathering, slicing_and_joining,
]  # fmt: skip


def check_problem(device, problem, seed):
    """Inputs lie in memory with their axes shuffled, and an addition follows that may fuse."""
    draw = Draw(seed)
    function, inputs, expected = problem(draw)
    orders = [draw.one(np.arange(x.ndim), draw.rng.permutation(x.ndim)) for x in inputs]
    stored = [x.transpose(order).copy() for x, order in zip(inputs, orders, strict=True)]
    dtype = np.float32 if expected.dtype.kind == "f" else expected.dtype
    addend = draw.normal(*(draw.one(1, n) for n in expected.shape)).astype(dtype)

    def whole(addend, *tensors):
        pairs = zip(tensors, orders, strict=True)
        return (
            function(*(ops.transpose(x, np.argsort(order).tolist()) for x, order in pairs)) + addend
        )

    result = devmem.compile(whole, addend, *stored, device=device)(addend, *stored).numpy()
    assert result.shape == expected.shape
    tolerance = 2e-5 * (1 + np.abs(expected).max(initial=0))
    np.testing.assert_allclose(result, expected + addend, rtol=0, atol=tolerance)


@pytest.fixture(scope="module", params=TARGETS)
def processor(request, cpu):
    with cpu.reopen(**TARGETS[request.param]) as device:
        yield list(TARGETS).index(request.param), device


@pytest.mark.parametrize("attempt", range(ROUNDS))
@pytest.mark.parametrize("problem", PROBLEMS)
def test_random_problem(processor, problem, attempt):
    number, device = processor
    check_problem(device, problem, (number, attempt))
