"""Recipes for ONNX Runtime's attention, and for its weights in blocks."""

import math

import numpy as np
from onnx_oracle import exception

from onnx_recipes.registry import F32, FLAG, I32, recipe

U8, I64 = np.dtype("uint8"), np.dtype("int64")


def _floats(n, *shape, given=True):
    return n.data(shape, "mild", F32) if given else n.inputs.append(None)


def _padding(n, batch, queries, keys):
    """Each query keeps its first key."""
    if n.chance(0.3):
        n.inputs.append(None)
    elif n.chance(0.3):
        n.given(n.between(1, keys, batch), I32)
    else:
        flags = n.rng.integers(2, size=n.pick((batch, keys), (batch, queries, keys)))
        n.given(flags | (np.arange(keys) == 0), I32)


def _options(n, heads):
    n.set(num_heads=heads)
    n.maybe(scale=[0.1, 0.5], unidirectional=FLAG, mask_filter_value=[-10000.0, -1e9])


@recipe("com.microsoft.MultiHeadAttention")
def multi_head_attention(n):
    (batch, heads), queries, past = n.between(1, 3, 2), n.pick(1, 3, 11), n.pick(0, 0, 4)
    keys, width = queries if past else n.pick(queries, 5), n.pick(4, 8)
    cached = not past and n.chance(0.3)
    _floats(n, batch, queries, heads * 4)
    for depth in (4, 4 if past or cached else width):
        shape = _floats(
            n, *((batch, heads, keys, depth) if cached else (batch, keys, heads * depth))
        ).shape
    _floats(n, heads * 8 + shape[-1], given=not cached and n.chance())
    _padding(n, batch, queries, past + keys)
    _floats(n, n.pick(1, batch), n.pick(1, heads), queries, past + keys, given=n.chance())
    for _ in range(2):
        _floats(n, batch, heads, past, 4, given=past)
    _options(n, heads)
    n.outputs = 3 if past else 1


@recipe("com.microsoft.Attention")
def projected_attention(n):
    (batch, heads), queries, past = n.between(1, 3, 2), n.pick(1, 3, 11), n.pick(0, 4)
    sizes = [heads * 4, heads * 4, heads * (4 if past else n.pick(4, 6))]
    _floats(n, batch, queries, 5)
    n.given(n.mild((5, sum(sizes)), F32) / 8, F32)
    _floats(n, sum(sizes))
    if n.chance(0.2):
        n.given([past + queries] * batch + [0] * batch, I32)
    else:
        _padding(n, batch, queries, past + queries)
    _floats(n, 2, batch, heads, past, 4, given=past)
    _floats(n, batch, heads, queries, queries, given=not past and n.chance())
    _options(n, heads)
    if sizes[2] != sizes[0]:
        n.set(qkv_hidden_sizes=sizes)
    n.outputs = 2 if past else 1


@recipe("com.microsoft.QAttention")
def quantized_attention(n):
    (batch, heads), queries = n.between(1, 3, 2), n.pick(1, 11)
    n.data([batch, queries, 6], "wild", U8)
    weights = n.data([6, heads * 12], "wild", n.pick(U8, np.dtype("int8")))
    _floats(n, heads * 12)
    for shape in ((), n.pick((), (heads * 12,))):
        n.given(n.positive(shape, F32) / 200, F32)
    _padding(n, batch, queries, queries)
    n.given(n.between(100, 140), U8)
    n.given(n.rng.integers(9, size=shape), weights.dtype)
    _options(n, heads)


@recipe("com.microsoft.GroupQueryAttention")
def group_query_attention(n):
    (batch, key_heads, group), past = n.between(1, 2, 3), n.pick(0, 5, 5)
    heads, queries = key_heads * group, 1 if past and batch > 1 else n.pick(1, 3, 11)
    packed, spare = n.chance(0.3), n.pick(0, 0, 13) if past else 0
    _floats(n, batch, queries, (heads + 2 * key_heads * packed) * 16)
    for _ in range(2):
        _floats(n, batch, queries, key_heads * 16, given=not packed)
    for _ in range(2):
        _floats(n, batch, key_heads, past + spare, 16)
    n.given([past + queries - 1 - 2 * k * bool(past) for k in range(batch)], I32)
    n.given(past + queries, I32, is_data=False)
    turns = n.chance()
    for _ in range(2):
        _floats(n, 20, 8, given=turns)
    n.inputs.append(None)
    _floats(n, batch, 1, queries, past + queries, given=n.chance(0.3))
    n.set(num_heads=heads, kv_num_heads=key_heads, do_rotary=int(turns))
    n.maybe(scale=[0.1], softcap=[0.0, 2.0], local_window_size=[-1, 2], rotary_interleaved=FLAG)
    n.outputs = 3


@recipe("com.microsoft.RotaryEmbedding")
def indexed_rotary_embedding(n):
    batch, heads, length = n.between(1, 3, 3)
    _floats(n, *n.pick([batch, heads, length, 8], [batch, length, heads * 8]))
    n.given(n.rng.integers(5, size=n.pick(1, (batch, length))), I64)
    turned = n.pick(4, 8)
    for _ in range(2):
        _floats(n, 9, turned // 2)
    if turned < 8 or n.chance():
        n.set(num_heads=heads, rotary_embedding_dim=turned)
    n.maybe(interleaved=FLAG)


@recipe("com.microsoft.RelativePositionBias")
def relative_position_bias(n):
    _floats(n, n.pick(8, 32), n.between(1, 3))
    for length in n.between(1, 60, 2):
        n.given(length, I64, is_data=False)
    n.set(max_distance=n.pick(23, 47))
    n.maybe(is_bidirectional=FLAG)


@exception("com.microsoft.RelativePositionBias")
def _(step, table, queries, keys, max_distance, is_bidirectional=0):
    """ONNX Runtime has it only for CUDA."""
    count = len(table) // (1 + is_bidirectional)

    def bucket(query, key):
        if key > query:
            return count + bucket(key, query) if is_bidirectional else 0
        if (distance := query - key) < (exact := count // 2):
            return distance
        share = math.log(distance / exact, max_distance / exact)
        return min(exact + int(share * (count - exact)), count - 1)

    buckets = [[bucket(query, key) for key in range(keys)] for query in range(queries)]
    return table.reshape(1, -1, len(table))[..., buckets]


@recipe("com.microsoft.MatMulNBits")
def matmul_in_blocks(n):
    bits, block = n.pick(2, 4, 4, 8), n.pick(16, 32, 64)
    depth, columns = n.pick(16, 70, 96), n.pick(1, 5, 40)
    blocks = -(-depth // block)
    _floats(n, *n.shape(n.between(1, 2), empty=False), depth)
    n.data([columns, blocks, block * bits // 8], "wild", U8)
    n.given(n.mild(n.pick((columns, blocks), columns * blocks), F32) / 2**bits, F32)
    kind = n.pick("none", "packed", "floats" if bits == 4 else "none")
    if kind == "packed":
        n.data([columns, -(-blocks * bits // 8)], "wild", U8)
    else:
        _floats(n, columns, blocks, given=kind == "floats")
    if bits == 4 and depth % block == 0 and n.chance(0.3):
        n.given(n.rng.permutation(depth) // block, I32)
    else:
        n.inputs.append(None)
    _floats(n, columns, given=n.chance())
    n.set(K=depth, N=columns, bits=bits, block_size=block)
    n.maybe(accuracy_level=[0, 1])


@recipe("com.microsoft.MatMulBnb4")
def matmul_of_codes(n):
    block, depth, columns = n.pick(16, 32, 64), n.pick(16, 35, 96), n.pick(1, 5, 40)
    _floats(n, *n.shape(n.between(1, 2), empty=False), depth)
    n.data([-(-depth * columns // 2)], "wild", U8)
    n.data([-(-depth * columns // block)], "positive", F32)
    n.set(K=depth, N=columns, block_size=block, quant_type=n.pick(0, 1))
    n.maybe(transB=[1], training_mode=[0])


@recipe("com.microsoft.GatherBlockQuantized")
def gather_in_blocks(n):
    bits, block, blocks = n.pick(2, 4, 8), n.pick(16, 32), n.between(1, 3)
    outer = [7, *n.shape(n.between(0, 1), empty=False)]
    n.data([*outer, blocks * block * bits // 8], "wild", U8)
    n.given(n.rng.integers(-7, 9, n.shape(n.between(1, 2), empty=False)), n.pick(I32, I64))
    _floats(n, *outer, blocks)
    if n.chance():
        n.data([*outer, -(-blocks * bits // 8)], "wild", U8)
    n.set(bits=bits, block_size=block, quantize_axis=len(outer))
