"""Each floating-point and general operator alone, small and large, beside ONNX Runtime.

Both sides find their inputs in memory that they can read, and leave a new result there. Weights
are constants. The peer always runs on the CPU, so only the CPU's table compares like with like.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import devmem
from benchmarks.harness import Bench, Prepare, Run, Table, close_to
from devmem import ops

Array = NDArray[Any]
_OPSET, _IR_VERSION = 21, 10
_TOLERANCE = 1e-4
"""Of the result's largest magnitude, or of 1 if that is more."""


@dataclass
class Case:
    name: str
    function: Callable[..., Any]
    """Takes the inputs."""
    onnx_type: str
    inputs: Sequence[Array]
    constants: Sequence[Any] | Array = ()
    """The node's further inputs. None leaves one out."""
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1
    """The node's. The first is compared."""


def run(bench: Bench) -> None:
    for device in bench.devices:
        for size in ("small", "large"):
            table = bench.table(f"Operators, {size}", device)
            for case in cases(size == "large"):
                name = f"{case.name} {'x'.join(map(str, case.inputs[0].shape))}"
                if bench.wants(name):
                    compare(table, name, case, device, bench.threads)


def compare(
    table: Table, name: str, case: Case, device: devmem.Device, threads: int, **peers: Prepare
) -> None:
    peer = onnx_runtime(case, threads)
    expected = peer()
    scale = max(1.0, float(np.abs(expected, dtype=np.float64).max()))
    table.compare(
        name,
        ours=partial(with_devmem, case, device),
        peers={"ONNX Runtime": lambda: peer, **peers},
        check=close_to(expected, _TOLERANCE * scale),
    )


def with_devmem(case: Case, device: devmem.Device) -> Run:
    tensors = [device.tensor(array) for array in case.inputs]
    program = devmem.compile(case.function, *tensors)

    def call() -> Any:
        result = program(*tensors)
        device.synchronize()
        return result

    return call


def _feeds(case: Case) -> dict[str, Array]:
    return {f"x{k}": array for k, array in enumerate(case.inputs)}


def onnx_model(case: Case) -> bytes:
    from onnx import helper, numpy_helper

    feeds = _feeds(case)
    names = ["" if value is None else f"c{k}" for k, value in enumerate(case.constants)]
    outputs = [f"y{k}" for k in range(case.outputs)]
    graph = helper.make_graph(
        [helper.make_node(case.onnx_type, [*feeds, *names], outputs, **case.attributes)],
        case.name,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [*map(helper.make_empty_tensor_value_info, outputs)],
        [
            numpy_helper.from_array(np.asarray(value), name)
            for name, value in zip(names, case.constants, strict=True)
            if name
        ],
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    return bytes(model.SerializeToString())


def onnx_runtime(case: Case, threads: int) -> Run:
    import onnxruntime

    feeds, options = _feeds(case), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        onnx_model(case), options, providers=["CPUExecutionProvider"]
    )
    return lambda: session.run(None, feeds)[0]


def cases(large: bool) -> Iterator[Case]:
    """Small operands hold about 16 thousand elements, and large ones one to two million."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return rng.standard_normal(shape, np.float32)

    matrix = normal(*((2048, 768) if large else (64, 256)))
    narrow = normal(400_000 if large else 5000, 3)
    maps = normal(*((1, 128, 112, 112) if large else (1, 80, 14, 14)))
    photo = normal(*((1, 3, 600, 800) if large else (1, 3, 64, 80)))
    yield from _elementwise(matrix, narrow, maps, normal)
    yield from _lines(matrix, narrow, maps, normal)
    yield from _movement(matrix, maps, photo, rng)
    yield from _selections(matrix, rng)
    yield from _detection(maps, photo, large, rng)
    yield from _windows(maps, photo, normal)
    yield from _products(matrix, large, normal)
    yield from _sequences(large, normal)


def _elementwise(
    x: Array, narrow: Array, maps: Array, normal: Callable[..., Array]
) -> Iterator[Case]:
    other, positive, unit = normal(*x.shape), abs(x) + 0.1, np.tanh(x) * 0.99
    whole, divisors = (x * 1000).astype(np.int32), (positive * 30).astype(np.int32)
    functions = {
        "relu": "Relu", "leaky_relu": "LeakyRelu", "elu": "Elu", "selu": "Selu",
        "sigmoid": "Sigmoid", "hard_sigmoid": "HardSigmoid", "hard_swish": "HardSwish",
        "gelu": "Gelu", "softplus": "Softplus", "softsign": "Softsign", "mish": "Mish",
        "tanh": "Tanh", "erf": "Erf", "exp": "Exp", "sin": "Sin", "cos": "Cos", "arctan": "Atan",
        "sinh": "Sinh", "arcsinh": "Asinh", "abs": "Abs", "sign": "Sign", "floor": "Floor",
        "round": "Round", "isnan": "IsNaN",
    }  # fmt: skip
    for domain, names in (
        (x, functions),
        (positive, {"log": "Log", "sqrt": "Sqrt", "reciprocal": "Reciprocal"}),
        (unit, {"tan": "Tan", "arcsin": "Asin", "arctanh": "Atanh"}),
    ):
        for name, onnx_type in names.items():
            yield Case(name, getattr(ops, name), onnx_type, [domain])
    yield Case("add", ops.add, "Add", [x, other])
    yield Case("add a row", ops.add, "Add", [x, other[0]])
    yield Case("add a narrow row", ops.add, "Add", [narrow, narrow[0]])
    yield Case("multiply channels", ops.multiply, "Mul", [maps, normal(maps.shape[1], 1, 1)])
    yield Case("divide", ops.divide, "Div", [x, positive])
    yield Case("divide int32", ops.truncate_divide, "Div", [whole, divisors])
    yield Case("remainder int32", ops.remainder, "Mod", [whole, divisors])
    yield Case("fmod", ops.fmod, "Mod", [x, positive], [], {"fmod": 1})
    yield Case("power", ops.power, "Pow", [positive, unit])
    yield Case("maximum", ops.maximum, "Max", [x, other])
    yield Case("less", ops.less, "Less", [x, other])
    yield Case("logical_and", ops.logical_and, "And", [x > 0, other > 0])
    yield Case("bitwise_xor", ops.bitwise_xor, "BitwiseXor", [whole, divisors])
    yield Case("where", ops.where, "Where", [x > 0, x, other])
    yield Case("clip", lambda x: ops.clip(x, 0, 6), "Clip", [x], np.array([0, 6], np.float32))
    yield Case("cast to float16", lambda x: ops.cast(x, "float16"), "Cast", [x], [], {"to": 10})
    yield Case("cast to int32", lambda x: ops.cast(x, "int32"), "Cast", [x], [], {"to": 6})


def _lines(x: Array, narrow: Array, maps: Array, normal: Callable[..., Array]) -> Iterator[Case]:
    drop = {"keepdims": 0}
    for name, onnx_type in (("sum", "ReduceSum"), ("mean", "ReduceMean"), ("max", "ReduceMax")):
        for where, axes in (("rows", [1]), ("columns", [0]), ("all", [0, 1])):
            function = partial(getattr(ops, name), axis=axes)
            yield Case(f"{name} of {where}", function, onnx_type, [x], [axes], drop)
    for where, axis in (("rows", 1), ("columns", 0)):
        along: dict[str, Any] = {"axis": axis}
        yield Case(
            f"sum of {where}", partial(ops.sum, **along), "ReduceSum", [narrow], [[axis]], drop
        )
        yield Case(
            f"argmax of {where}", partial(ops.argmax, **along), "ArgMax", [x], [], along | drop
        )
        yield Case(f"cumsum of {where}", partial(ops.cumsum, **along), "CumSum", [x], [axis])
    yield Case("softmax", ops.softmax, "Softmax", [x])
    yield Case("softmax", ops.softmax, "Softmax", [narrow])
    yield Case("softmax", ops.softmax, "Softmax", [x.reshape(1, -1)])
    yield Case(
        "softmax of channels", partial(ops.softmax, axis=1), "Softmax", [maps], [], {"axis": 1}
    )
    yield Case("log_softmax", ops.log_softmax, "LogSoftmax", [x])
    yield Case("l2_normalize", ops.l2_normalize, "LpNormalization", [x])
    affine = normal(2, x.shape[1])
    yield Case(
        "layer_norm", lambda x: ops.layer_norm(x, *affine), "LayerNormalization", [x], affine
    )
    moments = abs(normal(4, maps.shape[1]))
    yield Case(
        "batch_norm", lambda x: ops.batch_norm(x, *moments), "BatchNormalization", [maps], moments
    )
    yield Case("global_average_pool", ops.global_average_pool, "GlobalAveragePool", [maps])


def _movement(x: Array, maps: Array, photo: Array, rng: np.random.Generator) -> Iterator[Case]:
    heads, pixels = x.reshape(len(x), -1, 64), photo.transpose(0, 2, 3, 1).copy()
    for name, array, axes in (
        ("transpose", x, (1, 0)),
        ("transpose heads", heads, (1, 0, 2)),
        ("to channels-last", maps, (0, 2, 3, 1)),
        ("to channels-last", photo, (0, 2, 3, 1)),
        ("to channels-first", pixels, (0, 3, 1, 2)),
    ):
        yield Case(
            name, partial(ops.transpose, axes=axes), "Transpose", [array], [], {"perm": axes}
        )
    yield Case("concat", lambda *parts: ops.concat(parts, 1), "Concat", [x, -x], [], {"axis": 1})
    yield Case("slice", lambda x: x[:, 8:200], "Slice", [x], [[8], [200], [1]])
    yield Case("slice by 2", lambda x: x[:, ::2], "Slice", [x], [[0], [1 << 30], [1], [2]])
    yield Case("tile", lambda x: ops.tile(x, (1, 2)), "Tile", [x], [[1, 2]])
    yield Case(
        "broadcast_to", lambda row: ops.broadcast_to(row, x.shape), "Expand", [x[:1]], [x.shape]
    )
    widths = [(0, 0), (0, 0), (1, 1), (1, 1)]
    for mode in ("constant", "reflect"):
        function = partial(ops.pad, pad_width=widths, mode=mode)
        yield Case(f"pad {mode}", function, "Pad", [maps], [np.ravel(widths, "F")], {"mode": mode})
    for axis, where in enumerate(("rows", "columns")):
        indices = rng.permutation(x.shape[axis])
        along: dict[str, Any] = {"axis": axis}
        yield Case(
            f"gather {where}", partial(ops.gather, **along), "Gather", [x, indices], [], along
        )
    indices = rng.integers(0, x.shape[1], x.shape)
    yield Case(
        "gather_elements",
        partial(ops.gather_elements, axis=1),
        "GatherElements",
        [x, indices],
        [],
        along,
    )
    for mode, array in (("nearest", maps), ("linear", maps), ("cubic", photo)):
        function = partial(ops.resize, scales=(2, 2), mode=mode)
        scales = np.array([1, 1, 2, 2], np.float32)
        yield Case(f"resize {mode}", function, "Resize", [array], [None, scales], {"mode": mode})


def _selections(x: Array, rng: np.random.Generator) -> Iterator[Case]:
    def largest(x: devmem.Tensor, k: int) -> devmem.Tensor:
        return ops.top_k(x, k)[0]

    flat = x.ravel()
    for array, k in (x, 5), (x, x.shape[1]), (flat, 1000):
        yield Case(f"top {k}", partial(largest, k=k), "TopK", [array], [[k]], outputs=2)
    yield Case("nonzero", ops.nonzero, "NonZero", [x > 1])
    yield Case("compress", ops.compress, "Compress", [flat, flat > 0])
    yield Case("unique", lambda x: ops.unique(x).values, "Unique", [(flat * 99).astype(np.int64)])
    points, rows = rng.integers(0, x.shape, (x.size // 8, 2)), rng.permutation(len(x))[::2, None]
    yield Case("gather_nd", ops.gather_nd, "GatherND", [x, points])
    yield Case("scatter_nd", ops.scatter_nd, "ScatterND", [x, rows.copy(), -x[::2]])
    adding: dict[str, Any] = {"axis": 1, "reduction": "add"}
    inputs = x, rng.integers(0, x.shape[1], x.shape), -x
    function = partial(ops.scatter_elements, **adding)
    yield Case("scatter_elements, adding", function, "ScatterElements", inputs, [], adding)


def _detection(maps: Array, photo: Array, large: bool, rng: np.random.Generator) -> Iterator[Case]:
    count, classes = (8400, 80) if large else (1000, 1)
    corners = rng.random((1, count, 2), np.float32)
    boxes = np.concatenate([corners, corners + 0.2 * rng.random(corners.shape, np.float32)], -1)
    scores, options = rng.random((1, classes, count), np.float32), np.array([[0.5], [0.9]], "f4")
    function = partial(ops.non_max_suppression, limit=100, iou_threshold=0.5, score_threshold=0.9)
    yield Case("suppression", function, "NonMaxSuppression", [boxes, scores], [[100], *options])
    regions = boxes[0, : count // 28] * maps.shape[2]
    inputs = maps, regions, np.zeros(len(regions), np.int64)
    bins = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    yield Case("roi_align", partial(ops.roi_align, size=7, samples=2), "RoiAlign", inputs, [], bins)
    for x in maps, photo:
        grid = rng.uniform(-1, 1, (1, *x.shape[2:], 2)).astype(np.float32)
        yield Case("grid_sample", ops.grid_sample, "GridSample", [x, grid])


def _windows(maps: Array, photo: Array, normal: Callable[..., Array]) -> Iterator[Case]:
    def geometry(size: int, stride: int) -> dict[str, Any]:
        return {"strides": [stride] * 2, "pads": [(size - 1) // 2] * 4}

    for name, onnx_type in (("max_pool", "MaxPool"), ("average_pool", "AveragePool")):
        for array, size, stride in ((maps, 3, 2), (maps, 3, 1), (photo, 2, 2)):
            options = geometry(size, stride)
            function = partial(getattr(ops, name), size=size, **options)
            attributes = {"kernel_shape": [size] * 2, **options}
            yield Case(f"{name} {size}/{stride}", function, onnx_type, [array], [], attributes)
    yield Case(
        "local_response_norm",
        lambda x: ops.local_response_norm(x, 5),
        "LRN",
        [maps],
        [],
        {"size": 5},
    )
    channels = maps.shape[1]
    for name, depth, size, stride in (
        ("depthwise", 1, 3, 1),
        ("depthwise", 1, 5, 2),
        ("groups of 4", 4, 3, 1),
    ):
        w, bias, options = (
            normal(channels, depth, size, size),
            normal(channels),
            geometry(size, stride),
        )
        function = partial(ops.conv2d, w=w, bias=bias, groups=channels // depth, **options)
        attributes = {"group": channels // depth, **options}
        yield Case(f"{name} {size}/{stride}", function, "Conv", [maps], [w, bias], attributes)
    w, options = normal(channels, 32, 4, 4), geometry(4, 2)
    function = partial(ops.conv_transpose2d, w=w, **options)
    yield Case("conv_transpose2d 4/2", function, "ConvTranspose", [maps], [w], options)


def _products(x: Array, large: bool, normal: Callable[..., Array]) -> Iterator[Case]:
    heads, tokens = (12, 384) if large else (4, 32)
    yield Case(
        "matmul", ops.matmul, "MatMul", [normal(heads, tokens, 64), normal(heads, 64, tokens)]
    )
    row, w = normal(1, len(x)), normal(len(x), x.shape[1])
    yield Case("matmul of a row", ops.matmul, "MatMul", [row, x])
    function = partial(ops.gemm, trans_b=True)
    yield Case("gemm of a row, transposed", function, "Gemm", [x[:1], x], [], {"transB": 1})
    yield Case("matmul of a row by weights", partial(ops.matmul, b=w), "MatMul", [row], [w])


def _sequences(large: bool, normal: Callable[..., Array]) -> Iterator[Case]:
    """The small layer is a voice detector's, and the large one a text recogniser's."""
    steps, inputs, units, directions = (80, 512, 256, 2) if large else (32, 128, 128, 1)
    options = {"direction": "bidirectional" if large else "forward"}
    for name, gates in (("lstm", 4), ("gru", 3)):
        w, r = (normal(directions, gates * units, n) / (2 * n**0.5) for n in (inputs, units))
        layer = partial(getattr(ops, name), w=w, r=r, **options)
        function = partial(lambda layer, x: layer(x)[0], layer)
        attributes = {"hidden_size": units, **options}
        yield Case(name, function, name.upper(), [normal(steps, 1, inputs)], [w, r], attributes)
    window = np.hanning(512).astype(np.float32)
    function = partial(ops.stft, step=128, window=window)
    yield Case("stft", function, "STFT", [normal(1, 160_000 if large else 4000, 1)], [128, window])
    volume, w = normal(1, 32, *((16, 28, 28) if large else (4, 8, 8))), normal(32, 32, 3, 3, 3)
    yield Case("conv3d", partial(ops.conv3d, w=w, pads=1), "Conv", [volume], [w], {"pads": [1] * 6})
