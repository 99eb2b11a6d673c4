"""What the floating-point and general operators refuse, and their less common options."""

import numpy as np
import pytest

import devmem
from benchmarks.operators import Case, onnx_runtime
from devmem import errors, ops

X = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)

REFUSALS = [
    (lambda x: x + "1", errors.DtypeError, "'1' is not a value of float32"),
    (lambda x: ops.cast(x, "uint8") + 256, errors.DtypeError, "256 is not a value of uint8"),
    (lambda x: x << 1, errors.DtypeError, "left_shift is not defined for float32"),
    (lambda x: ops.where(x, x, x), errors.DtypeError, "condition must be bool"),
    (lambda x: ops.gelu(x, "erf"), errors.InvalidArgument, "'none' or 'tanh'"),
    (lambda x: bool(x == x), errors.InvalidState, "no truth value"),
    (lambda x: len(x[0, 0, 0, 0]), errors.DtypeError, "no axes"),
    (lambda x: x[0, 2], errors.OutOfRange, "index 2 is outside an axis of extent 2"),
    (lambda x: x[0, 0, 0, 0, 0], errors.OutOfRange, "does not fit"),
    (lambda x: x[::0], errors.InvalidArgument, "Cannot index"),
    (lambda x: x[[0.5]], errors.DtypeError, "indices must be"),
    (lambda x: x[(None,) * 5], errors.LimitExceeded, "more than 8 axes"),
    (lambda x: ops.sum(x, (1, -3)), errors.InvalidArgument, "names an axis twice"),
    (lambda x: ops.max(x, 4), errors.InvalidArgument, "has no axis 4"),
    (lambda x: ops.transpose(x, 1), errors.InvalidArgument, "not a permutation"),
    (lambda x: x.reshape(np.ones((2, 2), int)), errors.ShapeError, "sequence of integers"),
    (lambda x: ops.any(x), errors.DtypeError, "must be bool"),
    (lambda x: ops.softmax(x, beta=0), errors.InvalidArgument, "beta must be positive"),
    (lambda x: ops.layer_norm(x, X[..., :3]), errors.ShapeError, "Cannot broadcast"),
    (lambda x: ops.local_response_norm(x, 4), errors.InvalidArgument, "size must be odd"),
    (lambda x: ops.max_pool(x, 4), errors.ShapeError, "does not fit"),
    (lambda x: ops.max_pool(x, 2, pads=(1, 1)), errors.InvalidArgument, "one or 4 integers"),
    (lambda x: x @ x, errors.ShapeError, "cannot multiply"),
    (lambda x: ops.conv_transpose2d(x, X), errors.ShapeError, "do not fit"),
    (lambda x: ops.locally_connected(x, X[None, None], pads=1), errors.ShapeError, "w must have"),
    (lambda x: ops.concat([]), errors.Error, "needs a"),
    (lambda x: ops.concat([x, x[:, :1]], 3), errors.ShapeError, "differ outside axis 3"),
    (lambda x: ops.concat([x, x > 0]), errors.DtypeError, "tensor 1 must be float32"),
    (lambda x: ops.split(x, 2, 2), errors.ShapeError, "no 2 equal parts"),
    (lambda x: ops.broadcast_to(x, (3, 4)), errors.ShapeError, "Cannot broadcast"),
    (lambda x: ops.tile(x, (2**20, 2**20)), errors.LimitExceeded, "elements"),
    (lambda x: ops.pad(x, [(1, 1)] * 3), errors.InvalidArgument, "each of 4 axes"),
    (lambda x: ops.pad(x, -2), errors.ShapeError, "cannot crop"),
    (lambda x: ops.pad(x[:0], 1, "edge"), errors.ShapeError, "empty shape"),
    (lambda x: ops.gather(x, [0, 4], -1), errors.OutOfRange, "index 4 is outside"),
    (lambda x: ops.gather(x, x), errors.DtypeError, "indices must be"),
    (lambda x: ops.gather_elements(x, [0]), errors.ShapeError, "do not fit"),
    (lambda x: ops.resize(x), errors.InvalidArgument, "`sizes` or `scales`"),
    (lambda x: ops.resize(x, scales=[np.nan]), errors.InvalidArgument, "scales must be"),
    (lambda x: ops.resize(x, (2**29, 2**29)), errors.LimitExceeded, "elements"),
    (lambda x: ops.resize(x > 0, (2, 2), mode="linear"), errors.DtypeError, "float16 or float32"),
]


@pytest.mark.parametrize(("function", "error", "message"), REFUSALS)
def test_refusal_names_its_cause(cpu, function, error, message):
    with pytest.raises(error, match=message):
        function(cpu.tensor(X))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.stack([x, -x], -1), np.stack([X, -X], -1)),
        (lambda x: ops.transpose(x, np.argsort([3, 1, 2, 0])), X.swapaxes(0, 3)),
        (lambda x: x.reshape(np.array([-1, 4])), X.reshape(6, 4)),
        (lambda x: ops.pad(x, np.ones((4, 2), int)), np.pad(X, 1)),
        (lambda x: ops.resize(x, sizes=np.array([6, 4])), X.repeat(2, 2)),
        (lambda x: ops.flip(x, (1, 3)), np.flip(X, (1, 3))),
        (lambda x: ops.split(x, 2, -1)[1], X[..., 2:]),
        (lambda x: ops.pad(x, [(0, 0), (0, 0), (-1, 0), (1, -2)], "edge"), X[:, :, 1:, [0, 0, 1]]),
        (lambda x: ops.pad(x[:0], (1, 0), value=7), np.full((1, 3, 4, 5), 7, np.float32)),
        (lambda x: ops.where(x > 5, 1.0, 0), np.where(X > 5, 1, 0).astype(np.float32)),
        (lambda x: ops.clip(x, max=5), np.minimum(X, 5)),
        (lambda x: x**2 + 2**x, X**2 + 2**X),
        (lambda x: ops.cast(x / 10, "float16") == 0.1, X == 1),
        (lambda x: ops.max(x > 22, (2, 3)), np.array([[False, True]])),
        (lambda x: ops.argmax(x, keepdims=True), X.argmax(keepdims=True)),
        (lambda x: ops.cumsum(x), X.cumsum()),
        (lambda x: ops.sum(x[0, 1, 2, 3]), np.array(23, np.float32)),
        (lambda x: ops.global_max_pool(x), X.max((2, 3), keepdims=True)),
        (lambda x: x[..., :0] @ x[..., :0, :], np.zeros_like(X)),
        (
            lambda x: ops.fully_connected(x, X.reshape(24, 1), weights_reshaped=True),
            X.reshape(1, 24) @ X.reshape(24, 1),
        ),
    ],
)
def test_option_matches_numpy(cpu, function, expected):
    np.testing.assert_array_equal(function(cpu.tensor(X)).numpy(), expected, strict=True)


def test_tensors_stay_hashable_and_compare_with_other_things(cpu):
    x = cpu.tensor(X)
    assert {x: 1}[x] == 1
    assert x not in (None, "x")


def test_rms_norm(cpu):
    expected = X / np.sqrt(np.square(X).mean((2, 3), keepdims=True) + 1e-5) * X[0, 0]
    np.testing.assert_allclose(ops.rms_norm(cpu.tensor(X), X[0, 0], axis=2).numpy(), expected, 1e-5)


def test_resize_crops_and_extrapolates(cpu):
    roi = np.float32([0.25, -0.5, 1.25, 0.75])
    options = {"axes": [2, 3], "mode": "linear", "extrapolation_value": 9.0}
    attributes = options | {"coordinate_transformation_mode": "tf_crop_and_resize"}
    expected = onnx_runtime(Case("crop", None, "Resize", [X], [roi, None, [5, 6]], attributes), 1)()
    result = ops.resize(
        cpu.tensor(X), (5, 6), coordinates="tf_crop_and_resize", roi=roi.tolist(), **options
    )
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-5)


@pytest.mark.parametrize("retain", [False, True])
def test_weights_are_read_once(cpu, retain):
    w = np.ones((3, 4), np.float32)
    program = devmem.compile(
        lambda x: ops.fully_connected(x, w, retain_weights=retain), X[0, 0], device=cpu
    )
    w[:] = 0
    expected = X[0, 0, :2] @ np.ones((4, 3), np.float32)
    np.testing.assert_array_equal(program(X[0, 0, :2]).numpy(), expected)
