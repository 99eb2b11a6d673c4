"""Pools against the bound that planners stop at, and what a smaller pool costs in time.

The bound is the most that a network's activations take at once when each ONNX node is one step,
with no fusion, no results in place and no views. It counts the input and the output.
"""

import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil

import devmem
from benchmarks import runtimes, zoo
from benchmarks.harness import Bench, Run, Table, close_to
from benchmarks.planning import largest_first
from devmem import ops
from devmem.demo import networks
from devmem.errors import LimitTooSmall
from devmem.memory.lifetimes import take_turns
from devmem_shaders.sizes import round_up

Sizes = dict[str, int]
NETWORKS = {
    "ResNet-18": "resnet18",
    "ResNet-50": "resnet50",
    "VGG-19": "vgg19",
    "SqueezeNet": "squeezenet",
    "DenseNet-121": "densenet121",
    "MobileNetV3-small": "mobilenetv3_small",
}
_RESIDUAL = {"Residual 48-384": ((48, 96, 192, 384), 160), "Residual 24-96": ((24, 48, 96), 128)}
"""Each stage's channels, and the image's side. Without an early pooling, a quarter is tight."""
_UPSCALER = "Upscaler at 1080p"
_FRACTIONS = (3, 4, 5)
_IMAGE = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
_MIB = 1 << 20


def run(bench: Bench) -> None:
    for device in bench.devices:
        pools = bench.table("Default pools (seeded weights)", device, unit="MiB")
        totals = bench.table("total_bytes, and the growth of processes", device, unit="MiB")
        limits = bench.table("Time under a limit, against the default pool", device)
        for case in filter(bench.wants, NETWORKS):
            model = networks.model_path(NETWORKS[case], seeded=True)
            buffers = activations(model)
            bound = bound_of(buffers)
            shapes = {_input_name(model): _IMAGE.shape}
            load = partial(devmem.onnx.load, model, device, shapes=shapes)
            default = load()
            blobs = take_turns(buffers)
            peers = {
                "bound": bound,
                "ACL's rule": sum(max(buffers[k].size for k in blob) for blob in blobs),
                "greedy": largest_first(buffers),
            }
            if device.backend == "cpu":
                peers |= _in_own_process(_tinygrad_bytes, model)
                theirs = _in_own_process(_onnx_runtime_growth, model)
                ours = _in_own_process(_devmem_growth, model)
                _add(totals, case, default.memory.total_bytes, theirs | ours)
            _add(pools, case, default.memory.pool_bytes, peers)
            expected = runtimes.onnx_runtime(model, _IMAGE, bench.threads)()
            check = close_to(expected, 1e-3 * max(1, np.abs(expected).max()))
            for fraction in _FRACTIONS if device.backend == "cpu" else (4,):
                _limit(
                    limits,
                    f"{case} in 1/{fraction}",
                    load,
                    default,
                    _IMAGE,
                    bound // fraction,
                    check,
                )
        for case in filter(bench.wants, _RESIDUAL):
            _residual_network(case, device, pools, limits)
        if device.backend == "cpu" and bench.wants(_UPSCALER):
            _upscaler(device, limits)
        if bench.wants("4K chain"):
            _image_chain(device, pools, limits)


def activations(path: Path) -> list[devmem.Buffer]:
    """The lifetimes of the tensors that depend on the input, each node being one step."""
    model = onnx.load(path)
    for dimension, extent in zip(
        model.graph.input[0].type.tensor_type.shape.dim, _IMAGE.shape, strict=True
    ):
        dimension.dim_value = extent
    model.graph.output[0].type.tensor_type.ClearField("shape")
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    spans = {graph.input[0].name: [0, 0]}
    for step, node in enumerate(graph.node):
        if used := [name for name in node.input if name in spans]:
            for name in used:
                spans[name][1] = step
            spans[node.output[0]] = [step, step]
    sizes = {
        value.name: 4 * math.prod(each.dim_value for each in value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    return [devmem.Buffer(a, b + 1, round_up(sizes[name], 64)) for name, (a, b) in spans.items()]


def bound_of(buffers: list[devmem.Buffer]) -> int:
    return devmem.plan(buffers, time_limit=0).lower_bound


def _add(table: Table, case: str, ours: int, peers: Sizes) -> None:
    in_mib = {name: round(nbytes / _MIB, 2) for name, nbytes in peers.items()}
    table.add(case, ours=round(ours / _MIB, 3), peers=in_mib)


def _limit(
    table: Table,
    case: str,
    make: Callable[..., devmem.Program],
    default: devmem.Program,
    data: Any,
    limit: int,
    check: Callable[[Any], None],
) -> None:
    """A limit that is too small is shown with the smallest one that works."""
    notes = {"limit": f"{limit / _MIB:.2f} MiB"}
    try:
        program = make(memory_limit=limit)
    except LimitTooSmall as error:
        notes["limit"] += " (missed)"
        program = make(memory_limit=error.smallest)
    notes["pool"] = f"{program.memory.pool_bytes / _MIB:.2f} MiB"

    def prepare(program: devmem.Program) -> Run:
        x = program.device.tensor(data)
        return lambda: program(x).numpy()

    peers = {"default": partial(prepare, default)}
    table.compare(case, ours=partial(prepare, program), peers=peers, check=check, notes=notes)


def _residual_network(case: str, device: devmem.Device, pools: Table, limits: Table) -> None:
    widths, side = _RESIDUAL[case]

    def network(x: devmem.Tensor) -> devmem.Tensor:
        rng = np.random.default_rng(0)

        def conv(x: devmem.Tensor, filters: int, size: int = 3, stride: int = 1) -> devmem.Tensor:
            w = rng.standard_normal((filters, x.shape[1], size, size), np.float32)
            return ops.conv2d(x, w / math.sqrt(w[0].size), pads=size // 2, strides=stride)

        x = ops.relu(conv(x, widths[0], stride=2))
        for width in (width for width in widths for _ in range(2)):
            stride = 1 if width == x.shape[1] else 2
            y = conv(ops.relu(conv(x, width, stride=stride)), width)
            x = ops.relu(y + (x if stride == 1 else conv(x, width, 1, stride)))
        return ops.mean(x, (2, 3))

    image = np.ascontiguousarray(_IMAGE[..., :side, :side])
    make = partial(devmem.compile, network, image, device=device)
    default = make()
    bound = default.trace(devmem.Spec(image.shape)).peak_bytes()
    _add(pools, case, default.memory.pool_bytes, {"its bound": bound})
    check = close_to(network(device.tensor(image)).numpy(), 1e-3)
    _limit(limits, f"{case} in 1/4", make, default, image, bound // 4, check)


def _upscaler(device: devmem.Device, limits: Table) -> None:
    try:
        model = zoo.path("upscaler")
    except zoo.NotExported as error:
        limits.omitted[_UPSCALER] = str(error)
        return
    image = np.random.default_rng(0).random((1, 3, 1080, 1920), np.float32)
    make = partial(devmem.onnx.load, model, device, shapes={_input_name(model): image.shape})
    # The whole result is 380 MiB. Its first rows depend only on the image's first rows.
    strip = np.ascontiguousarray(image[:, :, :64])
    check = close_to(runtimes.onnx_runtime(model, strip, 1)()[:, :, :96], 1e-3)
    _limit(limits, _UPSCALER, make, make(), image, 64 * _MIB, lambda y: check(y[:, :, :96]))


def _image_chain(device: devmem.Device, pools: Table, limits: Table) -> None:
    def chain(photo: devmem.Tensor) -> devmem.Tensor:
        gx, gy = (ops.cast(g, "float32") for g in ops.sobel(ops.gaussian5x5(photo)))
        return ops.scale(ops.sqrt(gx * gx + gy * gy), (1080, 1920))

    photo = np.random.default_rng(0).integers(0, 256, (2160, 3840), np.uint8)
    bound = photo.size * (2 + 2 + 4)  # both gradients and their magnitude
    make = partial(devmem.compile, chain, photo, device=device)
    default = make()
    _add(pools, "4K chain", default.memory.pool_bytes, {"its bound": bound})
    check = close_to(chain(device.tensor(photo)).numpy(), 1e-3)
    _limit(limits, "4K chain in 1/10", make, default, photo, bound // 10, check)


def _input_name(model: Path) -> str:
    return onnx.load(model).graph.input[0].name


def _in_own_process(measure: Callable[[Path], Sizes], model: Path) -> Sizes:
    """Empty if the peer is not installed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(measure, model).result()
        except ModuleNotFoundError:
            return {}


def _growth(name: str, load: Callable[[], Run]) -> Sizes:
    """How much the process grows by loading a network and running it once, and at its peak."""
    before = psutil.Process().memory_info().rss
    infer = load()
    infer()
    sizes = {f"{name}'s process": psutil.Process().memory_info().rss - before}
    if psutil.LINUX:  # getrusage would report the parent's peak
        status = Path("/proc/self/status").read_text(encoding="utf-8")
        sizes[f"{name}'s peak"] = 1024 * int(status.partition("VmHWM:")[2].split()[0]) - before
    return sizes


def _onnx_runtime_growth(model: Path) -> Sizes:
    import onnxruntime

    def load() -> Run:
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        return partial(session.run, None, {session.get_inputs()[0].name: _IMAGE})

    return _growth("ONNX Runtime", load)


def _devmem_growth(model: Path) -> Sizes:
    import devmem.onnx

    return _growth("devmem", lambda: partial(devmem.onnx.load(model, "cpu"), _IMAGE))


def _tinygrad_bytes(model: Path) -> Sizes:
    """Its own counter, less the weights, once TinyJit has planned. The null device skips builds."""
    from tinygrad import Context, GlobalCounters, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    with Context(DEV="NULL"):
        runner = OnnxRunner(model)
        Tensor.realize(*(x for x in runner.graph_values.values() if isinstance(x, Tensor)))
        for tensor in onnx.load(model).graph.initializer:
            if tensor.data_type == onnx.TensorProto.INT64:  # shapes, which it reads back
                values = onnx.numpy_helper.to_array(tensor).tolist()
                runner.graph_values[tensor.name] = Tensor(values, device="PYTHON")
        weights, (name,) = GlobalCounters.mem_used, runner.graph_inputs
        infer = TinyJit(lambda x: next(iter(runner({name: x}).values())).realize())
        for _ in range(3):
            infer(Tensor.empty(_IMAGE.shape).realize())
        return {"tinygrad": int(GlobalCounters.mem_used - weights)}
