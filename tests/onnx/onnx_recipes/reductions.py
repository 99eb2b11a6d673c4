"""Recipes for reductions, normalisations and losses."""

import numpy as np
from onnx_generator import Unfit

from onnx_recipes.registry import FLAG, recipe


@recipe("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""")
def reduction(n):
    x = n.first(values="wild" if n.operator in ("ReduceMax", "ReduceMin") else "scaled")
    if n.operator == "ReduceProd" and x.dtype.kind == "f" and x.size > 200:
        raise Unfit  # it would overflow or not, by the order of its factors
    n.maybe(keepdims=FLAG, noop_with_empty_axes=FLAG)
    if x.ndim and n.chance(0.8):
        n.either("axes", n.axes(x.ndim, fewest=int(n.has("axes"))))


@recipe("ArgMax ArgMin")
def extreme_index(n):
    n.filled_axis(n.first(1), 0)
    n.maybe(keepdims=FLAG, select_last_index=FLAG)


@recipe("CumSum")
def running_sum(n):
    n.parameter(n.axis(n.first(1, values="spiked").ndim))
    n.maybe(exclusive=FLAG, reverse=FLAG)


@recipe("Hardmax LogCumSumExp LogSoftmax LpNormalization Softmax")
def along_an_axis(n):
    x = n.first(1, values="scaled")
    n.maybe(p=[1, 2])
    if x.ndim == 1 or n.chance(0.8):
        n.set(axis=n.axis(x.ndim))


@recipe("LayerNormalization RMSNormalization")
def layer_norm(n):
    x = n.first(1, values="scaled", empty="batch")
    n.maybe(epsilon=[1e-12, 0.1], stash_type=[1])
    shape = x.shape[n.filled_axis(x, -1) :]
    n.data(n.pick(shape, n.narrower(shape)), "mild")
    if n.optional():
        n.data(shape, "mild")
    n.outputs = n.pick(1, len(n.schema.outputs))


@recipe("BatchNormalization GroupNormalization InstanceNormalization")
def channel_norm(n):
    batch = n.operator == "BatchNormalization"
    x = n.first(2 if batch else 3, values="spiked", empty=batch and "batch")
    groups = n.pick(*(k for k in range(1, 9) if x.shape[1] % k == 0))
    n.set(num_groups=groups, is_test=1, consumed_inputs=[0, 0, 0, 1, 1])
    n.maybe(epsilon=[1e-3, 0.1], momentum=[0.5], training_mode=[0], stash_type=[1])
    shape = x.shape[1:] if n.maybe(spatial=FLAG) == 0 and n.version == 7 else x.shape[1:2]
    for values in ["mild", "mild", "mild", "positive"][: 4 if batch else 2]:
        n.data(shape, values)


@recipe("MeanVarianceNormalization")
def mean_variance(n):
    n.data([3, 2, 5, 4], n.pick("mild", "scaled"))
    n.maybe(axes=[[0, 2, 3], [2, 3], [0, 1, 2, 3], [1, 2]], epsilon=[0.1])


@recipe("LRN")
def response_norm(n):
    n.first(3, 5, "spiked", empty="batch")
    n.set(size=n.pick(1, 2, 3, 4, 5))
    n.maybe(alpha=[0.01, 1.0], beta=[0.5, 1.0], bias=[0.5, 2.0])


@recipe("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(n):
    x = n.first(2, values=n.pick("mild", "scaled"), empty=False)
    ignored = n.maybe(reduction=["none", "sum", "mean"], ignore_index=[-100, -1, 1])
    labels = n.rng.integers(x.shape[1], size=(len(x), *x.shape[2:]))
    n.given(np.where(n.rng.random(labels.shape) < 0.2, ignored or 0, labels))
    if n.optional():
        n.data(x.shape[1:2], "positive")
    n.outputs = n.pick(1, len(n.schema.outputs))
