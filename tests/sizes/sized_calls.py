"""A call of every operator, on inputs whose extents vary."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from devmem import ops

EXTENTS = {
    "n": range(2, 6),
    **dict.fromkeys("hw", range(2, 80)),
    **dict.fromkeys("HW", range(8, 80)),
    "l": range(2, 1500),
    "L": range(70, 1500),
    **dict.fromkeys("PQ", range(130, 200)),
}


class Call(NamedTuple):
    inputs: str
    """For each input, a dtype and extents: numbers, or letters of `EXTENTS`."""
    function: Callable
    executables: int = 1
    """The most that all sizes together may need."""

    def parsed(self):
        return [(np.dtype(dtype), axes) for dtype, *axes in map(str.split, self.inputs.split(";"))]


def weights(*shape, dtype="f4"):
    rng = np.random.default_rng(shape)
    if np.dtype(dtype).kind == "f":
        return (rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(dtype)
    return rng.integers(0, 100, shape).astype(dtype)


def last(x):
    """As a convolution leaves it: described as (N, C, H, W), with the channels last in memory."""
    return ops.transpose(x, (0, 3, 1, 2))


def indices(k, extent):
    return ops.cast(k, "int32") % extent


UNARY = """abs arccos arccosh arcsin arcsinh arctan arctanh ceil celu cos cosh elu erf exp expm1
floor gelu hard_sigmoid hard_swish isfinite isinf isnan leaky_relu log log1p mish negative
reciprocal relu round rsqrt selu sigmoid sign silu sin sinh softplus softsign sqrt square tan tanh
trunc"""
BINARY = """add arctan2 divide equal floor_divide fmod greater greater_equal less less_equal maximum
minimum multiply not_equal power remainder subtract"""
BITWISE = "bitwise_and bitwise_or bitwise_xor left_shift right_shift truncate_divide"
LOGICAL = "logical_and logical_or logical_xor"
REDUCTIONS = "max mean min sum argmax argmin"
HOG = ops.HogGeometry()
PERSON = ops.HogModel(HOG, weights(1, HOG.length)[0])


def each(names, *arguments, **options):
    return [getattr(ops, name)(*arguments, **options) for name in names.split()]


CALLS = {
    "unary": Call("f4 n l", lambda x: each(UNARY, x)),
    "binary": Call("f4 n l; f4 l", lambda a, b: each(BINARY, a, b)),
    "bitwise": Call("u1 h w; u1 h 1", lambda a, b: [*each(BITWISE, a, b % 9), ops.invert(a)]),
    "logical": Call("? h w; ? w", lambda a, b: [*each(LOGICAL, a, b), ops.logical_not(a)]),
    "choices": Call(
        "f4 h w; ? h w", lambda x, m: [ops.where(m, x, 1), ops.clip(x, -1, 1), ops.cast(x, "i1")]
    ),
    "sizes as numbers": Call(
        "f4 h w; i8 w",
        lambda x, k: [x / x.shape[0], k * x.size, ops.where(k < x.shape[1], x.shape[0], -1)],
    ),
    "arange": Call(
        "f4 l",
        lambda x: [
            ops.arange(x.shape[0], device=x.device),
            ops.arange(x.shape[0], 3, -2, "int16", device=x.device),
            ops.arange(-1.5, x.shape[0], 0.25, device=x.device),
            x + ops.arange(x.shape[0], 2 * x.shape[0], dtype="float32", device=x.device),
        ],
    ),
    "slices": Call(
        "i4 h w",
        lambda x: [
            x[1:, :-1],
            x[:40, 30:],
            x[-7:, ::3],
            x[50:2:-2, -1],
            x[x.shape[0] // 2 :, None],
        ],
    ),
    "views": Call(
        "f4 n h w 6",
        lambda x: [
            ops.transpose(x, (0, 2, 3, 1)).reshape(x.shape[0], -1),
            ops.flip(x, (1, 3)),
            ops.broadcast_to(x[:, :1], x.shape),
            *ops.split(x, 3, 3),
            *ops.split(x, [3, 20], 1),
        ],
    ),
    "joins": Call(
        "f4 h w; f4 l w",
        lambda a, b: [ops.concat([a, b * 2]), ops.stack([a, -a], 1), ops.tile(a, (2, 3))],
    ),
    "pad": Call(
        "f4 H W",
        lambda x: [ops.pad(x, [(1, 2), (3, -1)], mode) for mode in ("constant", "reflect", "wrap")],
    ),
    "reductions along": Call("f4 n l", lambda x: each(REDUCTIONS, x, 1)),
    "reductions across": Call("f4 l w", lambda x: each(REDUCTIONS, x, 0), 2),
    "reductions apart": Call("f4 h 3 w", lambda x: [ops.sum(x, (0, 2)), ops.max(x)]),
    "products and truths": Call(
        "i4 h w; ? h w", lambda x, m: [ops.prod(x | 1, 1), ops.any(m, 0), ops.all(m, 1)]
    ),
    "running": Call(
        "i4 l w",
        lambda x: [ops.cumsum(x, 0, exclusive=True), ops.cumprod(x | 1, 1, reverse=True)],
        2,
    ),
    "normalisations": Call(
        "f4 n l", lambda x: each("softmax log_softmax l2_normalize layer_norm rms_norm", x)
    ),
    "normalisations across": Call(
        "f4 n h w 6", lambda x: [ops.layer_norm(last(x), axis=2), ops.softmax(x, 1)], 2
    ),
    "channel normalisations": Call(
        "f4 n 5 h w",
        lambda x: [ops.batch_norm(x, *abs(weights(4, 5))), ops.local_response_norm(x, 3)],
    ),
    "resize nearest": Call(
        "f4 n 3 h w",
        lambda x: [
            ops.resize(x, scales=(2, 2), coordinates="asymmetric", nearest_mode="floor"),
            ops.resize(x, scales=(0.7, 1.3)),
            ops.resize(x, scales=(Fraction(5, 3), Fraction(1, 2))),
        ],
    ),
    "resize to sizes": Call("u1 n h w 3; u1 H W", lambda x, y: ops.resize(last(x), y.shape), 4),
    "resize linear": Call(
        "f4 n h w 8",
        lambda x: [
            ops.resize(last(x), scales=(2, 2), mode="linear"),
            ops.resize(last(x), (90, 100), mode="linear", coordinates="align_corners"),
        ],
    ),
    "resize filtered": Call(
        "f4 2 H W", lambda x: ops.resize(x, (7, 5), mode="cubic", antialias=True)
    ),
    "resize crop": Call(
        "f4 2 h w",
        lambda x: ops.resize(
            x, (90, 81), mode="linear", coordinates="tf_crop_and_resize", roi=(-0.1, 0, 0.8, 1.2)
        ),
    ),
    "conv2d": Call("f4 n 3 H W", lambda x: ops.conv2d(x, weights(8, 3, 3, 3), strides=2, pads=1)),
    "conv2d wide": Call(
        "f4 1 H W 32", lambda x: ops.conv2d(last(x), weights(32, 32, 3, 3), pads=1), 2
    ),
    "conv2d depthwise": Call(
        "f4 n h w 8", lambda x: ops.conv2d(last(x), weights(8, 1, 3, 3), pads=1, groups=8)
    ),
    "conv_transpose2d": Call(
        "f4 n 4 h w", lambda x: ops.conv_transpose2d(x, weights(4, 5, 3, 3), strides=2, pads=1)
    ),
    "locally_connected": Call(
        "f4 n 2 4 4", lambda x: ops.locally_connected(x, weights(3, 3, 5, 2, 2, 2))
    ),
    "pools": Call(
        "f4 n 5 H W",
        lambda x: [
            ops.max_pool(x, 3, strides=2, pads=1),
            ops.average_pool(x, 3, strides=2, pads=1, ceil_mode=True),
        ],
    ),
    "global pools": Call(
        "f4 n h w 8", lambda x: each("global_average_pool global_max_pool", last(x))
    ),
    "matmul": Call("f4 n h w; f4 n w H", ops.matmul),
    "dense layers": Call(
        "f4 h 24",
        lambda x: [ops.fully_connected(x, weights(9, 24)), ops.gemm(x, weights(24, 40), alpha=2)],
    ),
    "quantise": Call("f4 n l", lambda x: ops.dequantize(ops.quantize(x, 0.05, 3), 0.05, 3)),
    "integer products": Call(
        "u1 h 24",
        lambda x: [
            ops.quantized_matmul(x, weights(24, 9, dtype="i1"), 3),
            ops.gemm_lowp(x, weights(24, 9, dtype="u1"), b_zero=7),
        ],
    ),
    "quantized_conv2d": Call(
        "u1 n 4 H W", lambda x: ops.quantized_conv2d(x, weights(6, 4, 3, 3, dtype="i1"), 5, pads=1)
    ),
    "gathers": Call(
        "f4 h w; u1 l; u1 h w",
        lambda x, k, m: [
            ops.gather(x, indices(k, x.shape[0])),
            ops.gather_elements(x, indices(m, x.shape[1]), 1),
            ops.gather_nd(x, indices(k, x.shape[0])[:, None]),
        ],
    ),
    "scatters": Call(
        "i4 h w; u1 h w",
        lambda x, k: [
            ops.scatter_elements(x, indices(k, x.shape[0]), x, 0, "add"),
            ops.scatter_nd(x, indices(k, x.shape[0])[:, :1], x, "max"),
        ],
    ),
    "sorting": Call("f4 n L", lambda x: [ops.sort(x), ops.argsort(x), *ops.top_k(x, 5)], 4),
    "selections": Call(
        "u1 l; ? l", lambda x, m: [ops.nonzero(m), ops.compress(x, m), *ops.unique(x)], 4
    ),
    "non_max_suppression": Call(
        "f4 1 h 4; f4 1 2 h", lambda b, s: ops.non_max_suppression(b, s, 10, 0.3), 4
    ),
    "grid_sample": Call(
        "f4 n 3 h w; f4 n 2 3", lambda x, t: ops.grid_sample(x, ops.affine_grid(t, x.shape[2:]))
    ),
    "roi_align": Call(
        "f4 n 3 H W; u1 h 4",
        lambda x, r: ops.roi_align(
            x, ops.cast(r, "f4") / 8, indices(r[:, 0], x.shape[0]), 2, samples=2
        ),
    ),
    "attention": Call(
        "f4 n 4 h 16; f4 n 2 l 16", lambda q, k: ops.attention(q, k, -k, causal=True), 2
    ),
    "rotary_embedding": Call("f4 n h 16; f4 h 8", lambda x, t: ops.rotary_embedding(x, t, 1 - t)),
    "blocks": Call(
        "f4 h 64; u1 w 32",
        lambda x, w: [
            ops.block_matmul(x, weights(24, 32, dtype="u1"), weights(24, 2)),
            ops.dequantize_blocks(w, ops.cast(w[:, :2], "f4")),
        ],
    ),
    "item": Call("f4 l; u1", lambda x, n: x[: ops.item(n, most=255)] * 2, 4),
    "cond": Call("f4 n l; ?", lambda x, c: ops.cond(c, lambda x: x + 1, ops.softmax, x), 3),
    "while_loop": Call(
        "f4 h w", lambda x: ops.while_loop(lambda x: ops.max(x * x) < 99, lambda x: x * 2, x), 3
    ),
    "scan": Call(
        "f4 h w", lambda x: ops.scan(lambda total, row: (total + row, total * row), x[0], x), 3
    ),
    "bitcast": Call("f4 h w", lambda x: ops.bitcast(x, "int32")),
    "det": Call("f4 l 3 3", ops.det),
    "einsum": Call("f4 n h 8; f4 n w 8", lambda a, b: ops.einsum("nic,njc->nij", a, b)),
    "random": Call(
        "f4 n l",
        lambda x: [
            *each("random_bits random_normal random_uniform", x.shape, 7, device=x.device),
            ops.bernoulli(ops.sigmoid(x), 7),
        ],
    ),
    "multinomial": Call("f4 h 9", lambda x: ops.multinomial(x, 3, 7)),
    "col2im": Call(
        "f4 n 8 h w",
        lambda x: ops.col2im(x.reshape(*x.shape[:2], -1), [n + 1 for n in x.shape[2:]], 2),
    ),
    "volumes": Call(
        "f4 1 2 n h w",
        lambda x: each("conv3d conv_transpose3d", x, weights(2, 2, 3, 3, 3), pads=1),
    ),
    "deform_conv": Call(
        "f4 n 2 h w; f4 n 18 h w", lambda x, by: ops.deform_conv(x, weights(4, 2, 3, 3), by, pads=1)
    ),
    "other pools": Call(
        "f4 n 3 H W; u1 h 5",
        lambda x, regions: [
            ops.lp_pool(x, 2),
            *ops.max_pool_with_indices(x, 2, strides=2),
            ops.max_roi_pool(x, ops.cast(regions % np.uint8([1, 4, 4, 99, 99]), "f4"), 2),
        ],
        2,
    ),
    "fourier": Call("f4 n L 1", lambda x: [ops.dft(x, 64), ops.stft(x, 16, length=32)]),
    "recurrent": Call(
        "f4 h n 5",
        lambda x: [
            getattr(ops, name)(x, weights(1, gates * 8, 5), weights(1, gates * 8, 8))
            for name, gates in (("rnn", 1), ("gru", 3), ("lstm", 4))
        ],
    ),
    "reverse_sequence": Call(
        "f4 h n 5; u1 n", lambda x, k: ops.reverse_sequence(x, indices(k, x.shape[0]))
    ),
    "filters": Call(
        "u1 H w 3",
        lambda x: [
            ops.gaussian5x5(x),
            *ops.sobel(x, 5, border="constant"),
            *ops.scharr(x),
            ops.convolve(x, weights(3, 5, dtype="i2")),
        ],
    ),
    "gaussian_pyramid": Call("u1 P Q", lambda x: ops.gaussian_pyramid(x, 4)),
    "canny": Call("u1 H w 3", lambda x: ops.canny(ops.to_grey(x), 200, 500)),
    "scale nearest": Call("u1 H W 3", lambda x: ops.scale(x, (30, 13), "nearest"), 3),
    "scale bilinear": Call("f4 H W; u1 P Q", lambda x, y: ops.scale(x, y.shape), 3),
    "scale by half": Call("i2 P Q", lambda x: ops.scale(x, (x.shape[0] // 2, x.shape[1] // 2)), 3),
    "scale area": Call("u1 P Q 3", lambda x: ops.scale(x, (21, 24), "area"), 4),
    "network_input": Call(
        "u1 P Q 3",
        lambda x: [ops.network_input(x), ops.network_input(x, (128, 128), crop=0.875)],
        4,
    ),
    "optical_flow": Call(
        "u1 P Q; u1 h 2",
        lambda x, p: ops.optical_flow(x, ops.gaussian5x5(x), ops.cast(p, "f4") / 2, levels=2),
    ),
    "hog": Call("u1 P Q", lambda x: [*ops.hog_gradient(x), ops.hog_descriptor(x)]),
    "hog_detect": Call("u1 P Q", lambda x: ops.hog_detect(x, PERSON, -10.0).buffer[1:], 2),
}
