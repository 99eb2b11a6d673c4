"""Recurrent layers, transforms, random numbers and rarer windows serve all sizes from one trace."""

import logging
from functools import partial

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import devmem
from devmem import ops
from devmem_conformance.cases import _random as random
from devmem_conformance.cases._neural import windows
from devmem_conformance.cases._recurrent import layer

RNG = np.random.default_rng(0)
W, R, FILTERS, WINDOW, LONG_WINDOW = (
    RNG.standard_normal(shape, np.float32) / 4
    for shape in ((2, 32, 3), (2, 32, 8), (4, 2, 3, 3, 3), 16, 512)
)


def parts(z):
    return np.stack([z.real, z.imag], -1)


def stft(window):
    def reference(x):
        return parts(np.fft.rfft(sliding_window_view(x, len(window), 1)[:, ::5] * window))

    return partial(ops.stft, step=5, window=window), reference


def first_steps(x):
    """Lengths that follow from the input: 2 and 1."""
    return (ops.cast if isinstance(x, devmem.Tensor) else np.astype)(x[0, :, 0] > 0, "int32") + 1


def reversed_steps(x):
    return np.concat([np.where((x[0, :, :1] > 0), x[1::-1], x[:2]), x[2:]])


def spread(x):
    y = np.einsum("ncdhw,cmzyx->nmdzhywx", x, FILTERS)
    return y.reshape(len(x), 2, *(3 * n for n in x.shape[2:]))


def added(x):
    y = np.zeros((len(x), 1, 2 * x.shape[2] + 2))
    for tap in range(4):
        y[:, 0, tap::2][:, : x.shape[2]] += x[:, tap]
    return y


def shifted_convolution(x):
    """Each tap moves one pixel down and to the right."""
    offsets = ops.broadcast_to(x.device.tensor(np.float32(1)), (x.shape[0], 18, *x.shape[2:]))
    return ops.deform_conv(x, FILTERS[..., 0], offsets, pads=1)


def first_maxima(x):
    places = windows(np.arange(x.size).reshape(x.shape), 2).astype(int)
    places = places.reshape(*places.shape[:4], 4)
    return np.take_along_axis(places, x.ravel()[places].argmax(4, keepdims=True), 4)[..., 0]


PROBLEMS = {
    "lstm": (
        lambda n, m: (m, n, 3),
        lambda x: ops.lstm(x, W, R, None, first_steps(x), direction="bidirectional")[0],
        lambda x: layer(x, W, R, None, first_steps(x), direction="bidirectional")[0],
    ),
    "gru": (
        lambda n, m: (n, 40 * m, 3),
        lambda x: ops.gru(x, W[:1, :24], R[:1, :24], batch_first=True)[1],
        lambda x: layer(x.swapaxes(0, 1), W[:1, :24], R[:1, :24])[1].swapaxes(0, 1),
    ),
    "reverse": (
        lambda n, m: (m, n, 3),
        lambda x: ops.reverse_sequence(x, first_steps(x)),
        reversed_steps,
    ),
    "short frames": (lambda n, m: (n, 7 + m), *stft(WINDOW)),
    "long frames": (lambda n, m: (n, 503 + m), *stft(LONG_WINDOW)),
    "dft": (
        lambda n, m: (n, m, 2),
        partial(ops.dft, inverse=True),
        lambda x: parts(np.fft.ifft(x.view("c8")[..., 0])),
    ),
    "irfft": (
        lambda n, m: (n, m // 2, 2),
        partial(ops.dft, inverse=True, onesided=True),
        lambda x: np.fft.irfft(x.view("c8"), axis=1),
    ),
    "normal": (
        lambda n, m: (n, m),
        lambda x: x + ops.random_normal(x.shape, 3),
        lambda x: x + random.normal(x.shape, 3),
    ),
    "multinomial": (
        lambda n, m: (n, m),
        lambda x: ops.multinomial(x, 3, 4),
        lambda x: random.classes(x, 3, 4),
    ),
    "einsum": (
        lambda n, m: (n, m, 2, 4),
        lambda x: ops.einsum("bqhd,bkhd->bhqk", x, x),
        lambda x: np.einsum("bqhd,bkhd->bhqk", x, x),
    ),
    "det": (lambda n, m: (n, m, 3, 3), ops.det, np.linalg.det),
    "conv3d": (
        lambda n, m: (n, 2, m, n + 3, m - 2),
        partial(ops.conv3d, w=FILTERS, pads=1, strides=(2, 1, 1)),
        lambda x: np.einsum("ncdhwzyx,mczyx->nmdhw", windows(x, 3, (2, 1, 1), 1), FILTERS),
    ),
    "conv_transpose3d": (
        lambda n, m: (n, 4, m, 2, 3),
        partial(ops.conv_transpose3d, w=FILTERS, strides=3),
        spread,
    ),
    "col2im": (
        lambda n, m: (n, 4, m),
        lambda x: ops.col2im(x, 2 * x.shape[2] + 2, 4, strides=2),
        added,
    ),
    "deform_conv": (
        lambda n, m: (n, 2, m, m + n),
        shifted_convolution,
        lambda x: np.einsum("nchwyx,mcyx->nmhw", windows(x, 3, 1, (0, 0, 2, 2)), FILTERS[..., 0]),
    ),
    "lp_pool": (
        lambda n, m: (n, 2, m, m + n),
        partial(ops.lp_pool, size=2),
        lambda x: np.linalg.norm(windows(x, 2), axis=(4, 5)),
    ),
    "indices": (
        lambda n, m: (n, 2, m, m + n),
        lambda x: ops.max_pool_with_indices(x, 2)[1],
        first_maxima,
    ),
    "max_roi_pool": (
        lambda n, m: (n, 2, m, m + n),
        partial(ops.max_roi_pool, regions=np.float32([[1, 2, 1, 99, 99]]), size=1),
        lambda x: x[1:2, :, 1:, 2:].max((2, 3), keepdims=True),
    ),
}
"""The shape for two sizes, the function and its reference."""


@pytest.mark.long
@pytest.mark.parametrize("name", PROBLEMS)
def test_sizes_after_the_second_compile_nothing(device, name, caplog):
    shape_for, function, reference = PROBLEMS[name]
    program = devmem.compile(lambda x: function(x), devmem.Spec(shape_for(2, 11)), device=device)
    rng = np.random.default_rng(1)
    for number, sizes in enumerate([(2, 11), (3, 14), (7, 9), (2, 32), (5, 17), (4, 16)]):
        x = rng.standard_normal(shape_for(*sizes), np.float32)
        caplog.clear()
        with caplog.at_level(logging.INFO, "devmem"):
            np.testing.assert_allclose(program(x).numpy(), reference(x), 1e-4, 1e-4)
        assert len(caplog.messages) == (number == 1), caplog.messages
