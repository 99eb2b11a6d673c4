"""Attention and rotary embeddings: ONNX's own, and those that ONNX Runtime's optimiser writes.

Masks are built from ordinary operators. The compiler moves those into the kernel of attention.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from devmem import ops
from devmem.errors import InvalidModel, ShapeError
from devmem.memory.tensor import Tensor
from devmem.onnx.quantized import Quantized
from devmem.onnx.rule import Data, Int, OptionalData, Value, on_device, require, rule
from devmem.onnx.rules import neural
from devmem.onnx.rules.elementwise import cast_to
from devmem.ops.neural.attention import checked_positions
from devmem.spec import checked_shape
from devmem_shaders.sizes import larger, same

_HEADS_FIRST = (0, 2, 1, 3)
_MASK_FILTER = -10000.0


def _with_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, heads, length, depth), also from (batch, length, heads * depth)."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"Cannot split the shape {x.shape} into {heads} heads.")
    return ops.transpose(x.reshape(*x.shape[:2], heads, x.shape[2] // heads), _HEADS_FIRST)


def _without_heads(x: Tensor) -> Tensor:
    batch, heads, length, depth = x.shape
    return ops.transpose(x, _HEADS_FIRST).reshape(batch, length, heads * depth)


def _after(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else ops.concat([past, new], 2)


def _by_batch(numbers: Tensor) -> Tensor:
    return cast_to(numbers, "int32").reshape(numbers.size, 1, 1, 1)


class _Mask:
    """What is added to the scores, and which keys are hidden."""

    def __init__(self, q: Tensor, k: Tensor, before: Tensor | int) -> None:
        """`before` counts the keys that precede the first query."""
        self._queries, self._keys, self._before = q.shape[2], k.shape[2], before
        self._dtype = q.dtype
        self._bias: Tensor | None = None
        self._visible: Tensor | None = None
        self._causal = False

    @property
    def keys(self) -> Tensor:
        return ops.arange(self._keys, dtype="int32")

    def add(self, bias: Tensor | None) -> None:
        """Keys beyond its last axis are hidden."""
        if bias is None:
            return
        flags, missing = bias.dtype.kind == "b", self._keys - (1, *bias.shape)[-1]
        if bias.ndim and missing:
            widths = [*[(0, 0)] * (bias.ndim - 1), (0, missing)]
            bias = ops.pad(bias, widths, value=False if flags else -math.inf)
        if flags:
            self.keep(bias)
        else:
            bias = cast_to(bias, self._dtype)
            self._bias = bias if self._bias is None else self._bias + bias

    def keep(self, visible: Tensor) -> None:
        self._visible = visible if self._visible is None else self._visible & visible

    def keep_window(self, left: int, right: int, *, causal: bool) -> None:
        """A query sees so many keys on either side of its own, or all for a negative number."""
        are_last = isinstance(self._before, int) and same(self._before + self._queries, self._keys)
        self._causal = causal and are_last
        if left >= 0:
            self.keep(self.keys >= self._positions(-left))
        if right >= 0 or (causal and not are_last):
            self.keep(self.keys <= self._positions(0 if causal else right))

    def filter(self, mask: Tensor | None, batch: int, value: float) -> None:
        """ONNX Runtime's masks: flags, or each sequence's end and then perhaps its start."""
        if mask is None:
            return
        require(mask.ndim < 4, "masks of four axes")
        if mask.ndim > 1:
            visible = mask.reshape(batch, 1, (1, *mask.shape[1:])[-2], mask.shape[-1]) > 0
        else:
            visible = self.keys < _by_batch(mask[:batch])
            if mask.size != batch:
                require(mask.size == 2 * batch, "masks for packed sequences")
                visible &= self.keys >= _by_batch(mask[batch:])
        self.add(ops.where(visible, 0.0, value))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, softcap: float
    ) -> Tensor:
        options: Any = {"scale": scale, "softcap": softcap if softcap > 0 else None}
        return ops.attention(q, k, v, self._joined(), causal=self._causal, **options)

    def applied(self, scores: Tensor) -> Tensor:
        if self._causal:
            self.keep(self.keys <= self._positions(0))
        if (mask := self._joined()) is None:
            return scores
        flags = mask.dtype.kind == "b"
        return ops.where(mask, scores, -math.inf) if flags else scores + cast_to(mask, scores.dtype)

    def _positions(self, shift: int) -> Tensor:
        return ops.arange(self._queries, dtype="int32").reshape(self._queries, 1) + (
            self._before + shift
        )

    def _joined(self) -> Tensor | None:
        if self._bias is None or self._visible is None:
            return self._visible if self._bias is None else self._bias
        return ops.where(self._visible, self._bias, -math.inf)


@rule("Attention")
def attention(
    q: Data,
    k: Data,
    v: Data,
    attn_mask: OptionalData = None,
    past_key: OptionalData = None,
    past_value: OptionalData = None,
    lengths: OptionalData = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    outputs: Sequence[bool],
) -> list[Tensor]:
    """The softmax is in f32, whatever `softmax_precision` says."""
    if (past_key is None) != (past_value is None) or not (past_key is None or lengths is None):
        raise InvalidModel(
            "It needs both past keys and values or neither, and no lengths with them."
        )
    flat, q = q.ndim == 3, _with_heads(q, q_num_heads)
    k, v = (
        _after(past, _with_heads(x, kv_num_heads)) for past, x in ((past_key, k), (past_value, v))
    )
    before = 0 if past_key is None else past_key.shape[2]
    mask = _Mask(q, k, before if lengths is None else _by_batch(lengths) - q.shape[2])
    mask.add(attn_mask)
    mask.keep_window(left_window_size, right_window_size, causal=bool(is_causal))
    if lengths is not None:
        mask.keep(mask.keys < _by_batch(lengths))
    y = mask.attend(q, k, cast_to(v, q.dtype), scale, softcap)
    results = [_without_heads(y) if flat else y, k, v]
    if any(outputs[3:]):
        results.append(_scores(q, k, mask, scale, softcap, qk_matmul_output_mode))
    return results


def _scores(
    q: Tensor, k: Tensor, mask: _Mask, scale: float | None, cap: float, steps: int
) -> Tensor:
    """The products, then capped, then masked, then as weights."""
    batch, heads, length, depth = q.shape
    grouped = cast_to(q, "float32").reshape(batch, k.shape[1], heads // k.shape[1] * length, depth)
    scores = grouped @ ops.transpose(cast_to(k, "float32"), (0, 1, 3, 2))
    scores = scores.reshape(batch, heads, length, k.shape[2]) * (
        depth**-0.5 if scale is None else scale
    )
    scores = ops.tanh(scores / cap) * cap if steps >= 1 and cap > 0 else scores
    scores = mask.applied(scores) if steps >= 2 else scores
    if steps >= 3:
        hidden = ops.equal(ops.max(scores, -1, keepdims=True), -math.inf)
        scores = ops.where(hidden, 0, ops.softmax(scores))
    return cast_to(scores, q.dtype)


@rule("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    q: Data,
    k: OptionalData = None,
    v: OptionalData = None,
    bias: OptionalData = None,
    padding: OptionalData = None,
    attention_bias: OptionalData = None,
    past_key: OptionalData = None,
    past_value: OptionalData = None,
    *shared_buffers: Value | None,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER,
) -> list[Tensor]:
    require(
        all(x is None for x in shared_buffers), "a past that shares its buffer with the present"
    )
    if k is None:
        q, k, v = _unpacked(q, 3)
    elif v is None:
        k, v = _unpacked(k, 2)
    parts = [q, k, v]
    if bias is not None:  # keys and values that have their heads already come from a cache
        width = q.shape[2]
        biases = ops.split(bias, [width, 2 * width])
        parts = [x + each if x.ndim == 3 else x for x, each in zip(parts, biases, strict=True)]
    q, k, v = (_with_heads(x, num_heads) for x in parts)
    k, v = _after(past_key, k), _after(past_value, v)
    mask = _Mask(q, k, 0 if past_key is None else past_key.shape[2])
    mask.filter(padding, q.shape[0], mask_filter_value)
    mask.add(attention_bias)
    # As in ONNX Runtime, a single query sees all keys.
    mask.keep_window(-1, -1, causal=bool(unidirectional) and q.shape[2] > 1)
    return [_without_heads(mask.attend(q, k, v, scale or None, 0)), k, v]


def _unpacked(x: Tensor, count: int) -> list[Tensor]:
    if x.ndim != 5 or x.shape[3] != count:
        raise ShapeError(f"Expected (batch, length, heads, {count}, depth), not {x.shape}.")
    return [x[:, :, :, k].reshape(*x.shape[:2], x.shape[2] * x.shape[4]) for k in range(count)]


@rule("com.microsoft.Attention")
def projected_attention(
    x: Value,
    weights: Value,
    bias: OptionalData = None,
    mask_index: OptionalData = None,
    past: OptionalData = None,
    attention_bias: OptionalData = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    outputs: Sequence[bool],
) -> list[Tensor]:
    require(not past_present_share_buffer, "a past that shares its buffer with the present")
    require(not do_rotary, "do_rotary")
    projected = neural.matmul(x, weights)
    projected = projected if bias is None else projected + bias
    cuts: Any = [qkv_hidden_sizes[0], sum(qkv_hidden_sizes[:2])] if qkv_hidden_sizes else 3
    past_key, past_value = (None, None) if past is None else (past[0], past[1])
    q, k, v = ops.split(projected, cuts, 2)
    y, *present = multi_head_attention(
        *(q, k, v, None, mask_index, attention_bias, past_key, past_value),
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
    )
    return [y, ops.stack(present)] if any(outputs[1:]) else [y]


@rule("com.microsoft.QAttention")
def quantized_attention(
    x: Data,
    weights: Data,
    bias: Data,
    x_scale: Value,
    weight_scale: Value,
    mask_index: OptionalData = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: OptionalData = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER,
    outputs: Sequence[bool],
) -> list[Tensor]:
    return projected_attention(
        Quantized.of(x, x_scale, x_zero),
        Quantized.of(weights, weight_scale, weight_zero),
        bias,
        mask_index,
        past,
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
        outputs=outputs,
    )


@rule("com.microsoft.GroupQueryAttention")
def group_query_attention(
    q: Data,
    k: OptionalData,
    v: OptionalData,
    past_key: OptionalData,
    past_value: OptionalData,
    last_keys: Data,
    total: Int,
    cos: OptionalData = None,
    sin: OptionalData = None,
    positions: OptionalData = None,
    attention_bias: OptionalData = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm: OptionalData = None,
    k_norm: OptionalData = None,
    query_lengths: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
) -> list[Tensor]:
    require(head_sink is None and smooth_softmax != 1, "a softmax with a sink")
    require(k_scale is None and v_scale is None, "a quantised cache")
    require(query_lengths is None, "query_seqlens")
    if k is None or v is None:
        packed = _with_heads(q, num_heads + 2 * kv_num_heads)
        q, k, v = ops.split(packed, [num_heads, num_heads + kv_num_heads], 1)
    q, k, v = _with_heads(q, num_heads), _with_heads(k, kv_num_heads), _with_heads(v, kv_num_heads)
    if q_norm is not None:
        q, k = (ops.rms_norm(x, w, epsilon=qk_norm_epsilon) for x, w in ((q, q_norm), (k, k_norm)))
    batch, _, length, _ = q.shape
    held = 0 if past_key is None else past_key.shape[2]
    # Only in a batch do sequences differ, so that new keys lie within what `past_key` holds.
    appends = batch == 1 and total == held + length
    capacity = held + length if appends else larger(held, total)
    ends = _by_batch(last_keys) + 1
    before = checked_positions(
        ops.maximum(ends - length, 0), held if appends else 0, capacity - length
    )
    if do_rotary:
        if cos is None or sin is None:
            raise InvalidModel("do_rotary needs the caches of cosines and sines.")
        own = before.reshape(batch, 1) + ops.arange(length, dtype="int32")
        places = own if positions is None else positions
        q, k = (_rotated(x, cos, sin, places, rotary_interleaved) for x in (q, k))
    k, v = (
        _after(past, x) if appends else _inserted(past, x, before, capacity)
        for past, x in ((past_key, k), (past_value, v))
    )
    mask = _Mask(q, k, before)
    mask.add(attention_bias)
    mask.keep_window(local_window_size - 1, -1, causal=bool(causal))
    mask.keep(mask.keys < ends)
    return [_without_heads(mask.attend(q, k, v, scale or None, softcap)), k, v]


def _inserted(past: Tensor | None, new: Tensor, before: Tensor, capacity: int) -> Tensor:
    """Each sequence's first `before` rows of the past, then its new ones, then zeros."""
    batch, heads, length, depth = new.shape
    rows = ops.arange(capacity, dtype="int32").reshape(capacity, 1) - before
    indices = ops.broadcast_to(ops.clip(rows, 0, length - 1), (batch, heads, capacity, depth))
    later = ops.where((rows >= 0) & (rows < length), ops.gather_elements(new, indices, 2), 0)
    if past is None:
        return later
    return ops.where(
        rows < 0, ops.pad(past, [(0, 0), (0, 0), (0, capacity - past.shape[2]), (0, 0)]), later
    )


@rule("com.microsoft.RelativePositionBias")
def relative_position_bias(
    table: Data, queries: Int, keys: Int, *, max_distance: int, is_bidirectional: int = 0
) -> Tensor:
    """T5's bias. The table's shape says (buckets, heads), but its values lie head by head."""
    count, heads = table.shape
    each_way = count // 2 if is_bidirectional else count
    if not 0 < (exact := each_way // 2) < max_distance:
        raise InvalidModel(f"{count} buckets do not fit a max_distance of {max_distance}.")
    (span,) = checked_shape([2 * max_distance + 1])
    ahead = np.arange(span) - max_distance
    distance = abs(ahead) if is_bidirectional else np.maximum(-ahead, 0)
    ratio = distance.clip(exact).astype(np.float32) / exact
    far = exact + np.log(ratio) / math.log(max_distance / exact) * (each_way - exact)
    buckets = np.where(distance < exact, distance, far.astype(int).clip(max=each_way - 1))
    buckets += (ahead > 0) * (count // 2 if is_bidirectional else 0)
    by_offset = ops.gather(table.reshape(heads, count), on_device(buckets), 1)
    offsets = ops.arange(keys) - ops.arange(queries).reshape(queries, 1)
    places = ops.clip(offsets, -max_distance, max_distance) + max_distance
    return ops.gather(by_offset, places, 1)[None]


def _rotated(
    x: Tensor, cos: Tensor, sin: Tensor, places: Tensor | None, interleaved: int
) -> Tensor:
    """x is (batch, heads, length, depth). Without `places`, the tables have a row per token."""
    if places is not None:
        cos, sin = ops.gather(cos, places), ops.gather(sin, places)
    return ops.rotary_embedding(x, cos[:, None], sin[:, None], interleaved=bool(interleaved))


def _pairs(length: int) -> int:
    if length % 2:
        raise ShapeError(f"It turns pairs of elements, and so cannot take {length}.")
    return length // 2


@rule("RotaryEmbedding")
def rotary_embedding(
    x: Data,
    cos: Data,
    sin: Data,
    positions: OptionalData = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _with_heads(x, num_heads)
    pairs = _pairs(rotary_embedding_dim or heads.shape[3])
    if min(cos.shape[-1], sin.shape[-1]) < pairs:
        raise ShapeError(f"Tables of the shape {cos.shape} lack values for {pairs} pairs.")
    y = _rotated(heads, cos[..., :pairs], sin[..., :pairs], positions, interleaved)
    return _without_heads(y) if x.ndim == 3 else y


@rule("com.microsoft.RotaryEmbedding")
def indexed_rotary_embedding(
    x: Data,
    positions: Data,
    cos: Data,
    sin: Data,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """ONNX Runtime ignores `scale`, and `is_packed_batching` only lifts one of its checks."""
    if positions.ndim < 2:  # that of the first token
        positions = positions.reshape(1, 1) + ops.arange(x.shape[-2], dtype=positions.dtype)
    _pairs(rotary_embedding_dim or x.shape[-1])
    turned = rotary_embedding_dim or 2 * cos.shape[-1]
    heads = num_heads or x.shape[-1] // turned
    options = {"interleaved": interleaved, "num_heads": heads, "rotary_embedding_dim": turned}
    return rotary_embedding(x, cos, sin, positions, **options)
