"""Recipes for convolutions, pools, matrix products and attention."""

import numpy as np

from onnx_recipes.registry import F32, FLAG, recipe


def window(n, extents, dilates=True):
    """Sets the attributes of a window that fits these extents, and returns its size."""
    rank = len(extents)
    padding = n.maybe(auto_pad=["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    n.maybe(strides=[n.between(1, 3, rank)])
    dilations = (dilates and n.maybe(dilations=[n.between(1, 2, rank)])) or [1] * rank
    size = [n.between(1, min(4, (k - 1) // d + 1)) for k, d in zip(extents, dilations, strict=True)]
    if padding in (None, "NOTSET"):
        n.maybe(pads=[[n.between(0, k - 1) for k in size * 2]])
    return size


def filters(n, x):
    groups = n.maybe(group=[k for k in (1, 2, 3, x.shape[1]) if x.shape[1] % k == 0]) or 1
    size = window(n, x.shape[2:])
    n.maybe(kernel_shape=[size])
    return groups, [groups * n.pick(1, 2, 3, 9), x.shape[1] // groups, *size]


@recipe("Conv")
def conv(n):
    _, shape = filters(n, n.first(3, 5, "spiked", empty="batch"))
    n.data(shape, "mild")
    if n.optional():
        n.data(shape[:1], "mild")


@recipe("ConvTranspose")
def conv_transpose(n):
    x = n.first(3, 5, "spiked", empty="batch")
    groups, (count, _, *size) = filters(n, x)
    n.data([x.shape[1], count // groups, *size], "mild")
    if n.optional():
        n.data([count], "mild")
    strides, dilations = (n.attributes.get(k, [1] * len(size)) for k in ("strides", "dilations"))
    extra = n.maybe(output_padding=[[n.between(0, stride - 1) for stride in strides]]) or 0
    full = np.subtract(x.shape[2:], 1) * strides + np.subtract(size, 1) * dilations + 1 + extra
    if "pads" not in n.attributes and n.chance(0.3):
        n.set(output_shape=[max(int(k) - n.between(0, 3), 1) for k in full])


@recipe("AveragePool LpPool MaxPool")
def pool(n):
    x = n.first(3, 5, "wild" if n.operator == "MaxPool" else "scaled", empty="batch")
    n.set(kernel_shape=window(n, x.shape[2:]))
    n.maybe(ceil_mode=FLAG, count_include_pad=FLAG, storage_order=FLAG)
    if n.has("p"):
        n.maybe(p=[1, 2, 3] if n.version > 1 else [1.0, 2.0, 3.0])
    if len(n.schema.outputs) > 1 and np.isfinite(x).all() and n.chance():
        n.outputs = 2


@recipe("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(n):
    n.first(3, 5, "scaled", empty="batch")
    n.maybe(p=[1, 2, 3] if n.version > 1 else [1.0, 2.0, 3.0])


@recipe("MatMul")
def matmul(n):
    x = n.first(1, values="spiked")
    shape = n.pick([x.shape[-1]], [*n.broadcastable(x.shape[:-2]), x.shape[-1], n.pick(1, 3, 19)])
    n.data(shape, "mild" if x.dtype.kind == "f" else "wild")


@recipe("Gemm")
def gemm(n):
    x = n.first(*((1, 3) if n.version >= 29 else (2, 2)), "spiked")
    *rows, depth = (x.mT if n.maybe(transA=FLAG) and x.ndim > 1 else x).shape
    columns = n.pick(1, 3, 19)
    n.data([columns, depth] if n.maybe(transB=FLAG) else [depth, columns], "mild")
    if n.optional():
        broadcasts = n.maybe(broadcast=FLAG) or not n.has("broadcast")
        n.data(n.narrower([*rows, columns]) if broadcasts else [*rows, columns], "mild")
    n.maybe(alpha=[1.0, 2.0, 0.5], beta=[0.0, 1.0, 3.0, -0.5])


@recipe("GroupedMatMul")
def grouped_matmul(n):
    rows, depth = n.first(2, 2, "mild", empty=False).shape
    n.data([3, 5, depth] if n.maybe(transB=FLAG) else [3, depth, 5], "mild")
    n.given(n.rng.integers(3, size=(rows, 2)))
    if n.optional():
        n.data([3, 5], "mild")


@recipe("CausalConvWithState")
def causal_conv(n):
    batch, channels, _ = n.first(3, 3, "mild", empty="batch").shape
    size, dilation = n.between(2, 4), n.maybe(activation=["none", "silu", "swish"], dilation=[1, 2])
    n.data([channels, 1, size], "mild")
    for shape in ([channels], [batch, channels, (size - 1) * (dilation or 1)]):
        if n.optional():
            n.data(shape, "mild")
    n.outputs = 2


@recipe("RotaryEmbedding")
def rotary_embedding(n):
    batch, heads, length = n.between(1, 3, 3)
    n.set(num_heads=heads)
    n.data(n.pick([batch, heads, length, 8], [batch, length, heads * 8]), "mild")
    half = (n.maybe(interleaved=FLAG, rotary_embedding_dim=[0, 4, 8]) or 8) // 2
    indexed = n.chance()
    for _ in range(2):
        n.data([9, half] if indexed else [batch, length, half], "mild")
    if indexed:
        n.given(n.rng.integers(9, size=(batch, length)))


@recipe("Attention ai.onnx.preview.FlexAttention")
def attention(n):
    (batch, heads, length), total = n.between(1, 3, 3), n.between(3, 5)
    flat, group = n.has("q_num_heads") and n.chance(), n.between(1, 2)
    dtype = n.dtype()
    for count, steps in ((heads * group, length), (heads, total), (heads, total)):
        n.data([batch, steps, count * 4] if flat else [batch, count, steps, 4], "mild", dtype)
    if flat:
        n.set(q_num_heads=heads * group, kv_num_heads=heads)
    n.maybe(scale=[0.1, 1.0], softcap=[0.0, 2.0], is_causal=FLAG, softmax_precision=[1])
    n.maybe(left_window_size=[-1, 2], right_window_size=[-1, 1], qk_matmul_output_mode=[0, 3])
    if n.operator == "Attention":
        past = n.pick(0, 2)
        if n.optional():
            mask = n.mild([length, total + past], n.pick(dtype, np.dtype(bool)))
            n.given(mask, mask.dtype)
        for _ in range(past):
            n.data([batch, heads, past, 4], "mild", dtype)
        n.outputs = n.pick(3, 4) if past else 1


@recipe("LinearAttention")
def linear_attention(n):
    heads, length = n.between(1, 2), n.pick(1, 1, 3)
    n.set(q_num_heads=heads, kv_num_heads=heads)
    rule = n.maybe(update_rule=["linear", "gated", "delta", "gated_delta"]) or "gated_delta"
    n.maybe(scale=[0.0, 0.5], chunk_size=[2], v_num_heads=[0, heads])
    for _ in range(3):
        n.data([2, length, heads * 4], "mild")
    n.data([2, heads, 4, 4], "mild", n.dtype("T"))
    for part, sign in (("gated", -1), ("delta", 0.3)):
        gate = sign * n.positive([2, length, heads], F32)
        n.given(gate) if part in rule else n.inputs.append(None)
    n.outputs = 2
