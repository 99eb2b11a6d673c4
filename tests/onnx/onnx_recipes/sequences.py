"""Recipes and references for recurrent layers, signals, random numbers and the rarer windows."""

import zlib
from math import prod

import numpy as np
from onnx import helper
from onnx_generator import Unfit
from onnx_oracle import _evaluator, _run, _with, exception

from devmem_conformance.cases import _random as random
from onnx_recipes.products import window
from onnx_recipes.registry import F32, FLAG, code_of, recipe

_BOUNDED = ["Tanh", "Sigmoid", "HardSigmoid", "Softsign", "ScaledTanh"]
_UNBOUNDED = ["Relu", "Affine", "LeakyRelu", "Elu", "Softplus"]
_ALPHA = ("Affine", "LeakyRelu", "ScaledTanh", "HardSigmoid", "Elu")
_BETA = ("Affine", "ScaledTanh", "HardSigmoid")


@recipe("GRU LSTM RNN")
def recurrent(n):
    x = n.first(3, 3, "mild", empty=False)
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[n.operator]
    directions = 1 + (n.maybe(direction=["forward", "reverse", "bidirectional"]) == "bidirectional")
    batch_first, units = n.maybe(layout=FLAG), n.pick(1, 3, 8, 20)
    batch, steps = x.shape[:2] if batch_first else x.shape[1::-1]
    if not np.isfinite(x).all() or abs(x).max() > 20:
        raise Unfit

    def small(*shape):
        n.given(n.mild(shape, F32) / (4 * shape[-1] ** 0.5))

    small(directions, gates * units, x.shape[2])
    small(directions, gates * units, units)
    if n.optional():
        small(directions, 2 * gates * units)
    if n.optional():
        n.given(n.between(0, steps, batch))
    for _ in range(1 + (n.operator == "LSTM")):
        if n.optional():
            small(*((batch, directions) if batch_first else (directions, batch)), units)
    if n.optional():
        small(directions, 3 * units)
    n.set(hidden_size=units)
    n.maybe(clip=[0.4, 3.0], input_forget=FLAG, linear_before_reset=FLAG, output_sequence=FLAG)
    if n.chance():
        choices = _BOUNDED + _UNBOUNDED * (steps < 4)
        names = [n.pick(*choices) for _ in range(directions * functions)]
        n.set(activations=names)
        for attribute, takers in (("activation_alpha", _ALPHA), ("activation_beta", _BETA)):
            if numbers := [n.pick(0.25, 0.6) for name in names if name in takers]:
                n.set(**{attribute: numbers})
    n.outputs = n.between(max(n.schema.min_output, 1), len(n.schema.outputs))


@exception("GRU LSTM RNN")
def _recurrent(step, *arrays, layout=0, **_):
    """ONNX Runtime lacks `layout`. Its RNN wants an alpha and a beta for each direction."""
    if step.operator == "RNN" and (names := step.attributes.get("activations")):
        for attribute, takers in (("activation_alpha", _ALPHA), ("activation_beta", _BETA)):
            numbers = iter(step.attributes.get(attribute, ()))
            step = _with(
                step, **{attribute: [next(numbers) if x in takers else 0.0 for x in names]}
            )
    if not layout:
        return _run(step, arrays)
    arrays = [
        x.swapaxes(0, 1) if k in (0, 5, 6) and x is not None else x for k, x in enumerate(arrays)
    ]
    y, *states = _run(_with(step, layout=None), arrays)
    return [y.transpose(2, 0, 1, 3), *(x.swapaxes(0, 1) for x in states)]


@recipe("ReverseSequence")
def reverse_sequence(n):
    x, time = n.first(2, empty=False), n.pick(0, 1)
    if time or n.chance():
        n.set(time_axis=time, batch_axis=1 - time)
    n.given(n.between(0, x.shape[time], x.shape[1 - time]))


@exception("MaxRoiPool ReverseSequence")
def _before_more_dtypes(step, *arrays, **_):
    """Their newest versions only add dtypes, and ONNX Runtime lacks those versions."""
    return _run(step._replace(opset=10), arrays)


@recipe("DFT")
def dft(n):
    inverse, onesided = n.maybe(inverse=FLAG), n.maybe(onesided=FLAG)
    shape = n.shape(n.between(2, 3), empty=False)
    axis = n.between(0, len(shape) - 1)
    shape[axis] = n.pick(2, 5, 16, 30, 320, 401)
    n.data([*shape, 1 + bool(inverse) if onesided else n.pick(1, 2)], "mild")
    if n.optional():
        n.parameter(shape[axis] + n.pick(-1, 0, 1, 8))
    n.either("axis", n.pick(axis, axis - len(shape) - 1))


def _fourier(x, length, axis, inverse, onesided):
    z = x[..., :1].astype(float) + (1j * x[..., 1:].astype(float) if x.shape[-1] == 2 else 0)
    if inverse and onesided:
        return np.fft.irfft(z, length, axis)
    z = (np.fft.ifft if inverse else np.fft.fft)(z, length, axis)
    z = z.take(range(z.shape[axis] // 2 + 1), axis) if onesided else z
    return np.concat([z.real, z.imag], -1)


@exception("DFT")
def _dft(step, x, length=None, given_axis=None, axis=1, inverse=0, onesided=0):
    """ONNX Runtime's errors exceed the bound where a length is no power of two."""
    axis = axis if given_axis is None else int(given_axis)
    return _fourier(x, length and int(length), axis, inverse, onesided).astype(x.dtype)


@recipe("STFT")
def stft(n):
    length, onesided = n.pick(2, 7, 16, 400, 1024), n.maybe(onesided=FLAG) != 0
    parts = n.pick([], [1]) if onesided else n.pick([1], [2])
    n.data([n.between(1, 2), length + n.between(0, 40), *parts], "mild")
    n.parameter(n.pick(1, 3, 20))
    if windowed := n.optional():
        n.data([length], "positive")
    if not windowed or n.chance():
        n.parameter(length)


@exception("STFT")
def _stft(step, x, hop, window=None, length=None, onesided=1):
    """As for DFT."""
    window = np.ones(length) if window is None else window.astype(float)
    frames = np.lib.stride_tricks.sliding_window_view(np.atleast_3d(x), len(window), 1)[:, ::hop]
    return _fourier((frames * window).swapaxes(2, 3), None, 2, 0, onesided).astype(x.dtype)


@recipe("MelWeightMatrix")
def mel_weight_matrix(n):
    rate = n.pick(8000, 16000, 22050)
    for number in (n.pick(1, 8, 80), n.pick(16, 401, 512), rate):
        n.parameter(number)
    n.parameter(n.pick(0, 20, 300))
    n.parameter(n.pick(3000, 3800))
    n.maybe(output_datatype=[code_of(F32), code_of(np.dtype("int32"))])


@exception("MelWeightMatrix")
def _mel_weight_matrix(step, *numbers, **_):
    """Its result's dtype does not follow from those of the edges."""
    return _run(step, [*numbers[:3], *(x.astype(F32) for x in numbers[3:])])


@recipe("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def random_floats(n):
    if n.has("shape"):
        n.set(shape=n.shape(n.between(1, 3)))
    if (not n.has("shape") and n.first().dtype.kind != "f") or n.chance():
        n.set(dtype=code_of(n.pick(F32, np.dtype("float16"))))
    n.maybe(seed=[0.0, 1.5, -7.0], mean=[-2.0], scale=[0.0, 3.0], low=[-4.0], high=[1.0, 9.0])


@recipe("Bernoulli Multinomial")
def random_draws(n):
    if n.operator == "Bernoulli":
        n.given(n.rng.random(n.shape(n.between(0, 3))))
    else:
        n.data(n.shape(2, empty=False), "mild")
    n.maybe(seed=[0.0, 3.0], sample_size=[1, 9], dtype=[*map(code_of, n.allowed("T2"))])


@exception("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def _random(step, x=None, seed=None, shape=(), dtype=None, sample_size=1, **numbers):
    """Each runtime has a generator of its own. This is the manual's."""
    named = 1 << 32 | zlib.crc32(step.outputs[0].encode())
    seed = named if seed is None else int(np.float32(seed).view("u4"))
    dtype = dtype and helper.tensor_dtype_to_np_dtype(dtype)
    if step.operator == "Multinomial":
        return random.classes(x, sample_size, seed).astype(dtype or "int32")
    shape, dtype = (shape, dtype or F32) if x is None else (x.shape, dtype or x.dtype)
    if step.operator == "Bernoulli":
        values = random.uniform(shape, seed) < x.astype(float)
    elif "Normal" in step.operator:
        values = random.normal(shape, seed) * numbers.get("scale", 1) + numbers.get("mean", 0)
    else:
        low, high = numbers.get("low", 0), numbers.get("high", 1)
        values = low + random.uniform(shape, seed) * (high - low)
    return np.array(values, dtype)


@recipe("Einsum")
def einsum(n):
    extents = dict(zip("abcDe", n.shape(5, empty=False), strict=True))
    leading = n.pick([], [], [2], [3, 2])
    terms = ["".join(n.rng.choice([*extents], n.between(0, 3))) for _ in range(n.between(1, 3))]
    for term in terms:
        n.data([n.pick(k, k, 1) for k in leading] + [extents[label] for label in term], "mild")
    dots = "..." * bool(leading)
    labels = n.rng.permutation(sorted(set("".join(terms))))
    result = f" -> {dots}{''.join(labels[: n.between(0, len(labels))])}" * n.chance(0.7)
    n.set(equation=", ".join(dots + term for term in terms) + result or " ")


@exception("Einsum")
def _einsum(step, *operands, equation):
    """ONNX Runtime has it for few dtypes."""
    dtype = operands[0].dtype
    wide = [x.astype(float if dtype.kind == "f" else "int64") for x in operands]
    return np.asarray(np.einsum(equation, *wide)).astype(dtype)


@recipe("Det")
def det(n):
    size = n.pick(1, 2, 3, 5, 19)
    shape = [*n.shape(n.between(0, 2), empty=False)[:2], size, size]
    n.given(np.eye(size)[n.rng.permutation(size)] + n.mild(shape, F32) / (4 * size))


@recipe("CumProd")
def running_product(n):
    shape = n.shape(n.between(1, 4))
    floats = n.dtype().kind == "f"
    n.given(n.rng.choice([-1, 1], shape) * (1 + n.mild(shape, F32) / 99)) if floats else n.data(
        shape
    )
    n.parameter(n.axis(len(shape)))
    n.maybe(exclusive=FLAG, reverse=FLAG)


@recipe("BitCast")
def bit_cast(n):
    x = n.first(values="mild")
    n.set(to=code_of(n.pick(*(k for k in n.allowed("T2") if k.itemsize == x.dtype.itemsize))))
    if helper.tensor_dtype_to_np_dtype(n.attributes["to"]).kind == "b":
        raise Unfit  # other bytes than 0 and 1 are no booleans


@exception("BitCast")
def _bit_cast(step, x, to):
    """Halves cannot be widened first."""
    return x.view(helper.tensor_dtype_to_np_dtype(to))


@recipe("DeformConv")
def deform_conv(n):
    batch, channels, *extents = n.first(4, 4, "mild", empty=False).shape
    divisors = [k for k in (1, 2, 3, channels) if channels % k == 0]
    groups, moved = n.maybe(group=divisors) or 1, n.maybe(offset_group=divisors) or 1
    size = window(n, extents)
    n.maybe(kernel_shape=[size])
    filters, outputs = groups * n.pick(1, 3), _positions(n, extents, size)
    n.data([filters, channels // groups, *size], "mild")
    n.data([batch, moved * prod(size) * 2, *outputs], "mild")
    if n.optional():
        n.data([filters], "mild")
    if n.optional():
        n.data([batch, moved * prod(size), *outputs], "positive")


def _positions(n, extents, size):
    strides, dilations = (np.array(n.attributes.get(k, 1)) for k in ("strides", "dilations"))
    padding = np.reshape(n.attributes.get("pads", [0, 0]), (2, -1)).sum(0)
    return ((extents + padding - np.subtract(size, 1) * dilations - 1) // strides + 1).tolist()


@recipe("Col2Im")
def col2im(n):
    extents = n.between(1, 7, n.pick(2, 2, 3))
    size = window(n, extents)
    n.data(
        [n.between(1, 2), n.between(1, 3) * prod(size), prod(_positions(n, extents, size))], "mild"
    )
    n.parameter(extents)
    n.parameter(size)


@exception("Col2Im")
def _col2im(step, x, shape, size, **_):
    """ONNX Runtime has it only for floats, and misplaces some padded blocks of three axes."""
    run = _run if len(shape) < 3 else _evaluator
    return run(step, [x.astype(F32), shape, size])[0].astype(x.dtype)


@recipe("MaxRoiPool")
def max_roi_pool(n):
    x = n.first(4, 4, "mild", empty=False)
    if not np.isfinite(x).all():
        raise Unfit
    corners = n.rng.integers(-4, 40, (n.between(1, 4), 4)) / 2
    n.given([[n.between(0, len(x) - 1), *each] for each in corners])
    n.set(pooled_shape=n.between(1, 7, 2))
    n.maybe(spatial_scale=[0.25, 1.0, 0.7])
