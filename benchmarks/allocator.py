"""The caching allocator beside pyopencl's pool: time for a tensor, bytes held on real traces."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import devmem
from benchmarks.harness import Bench, NotMeasured, Run, Table
from devmem.demo import networks

_CALLS = 1000
_PICTURES = 200
_SIDES = range(160, 641)

Trace = list[tuple[str, int | None]]
"""A name and a size allocate. A name and None free."""


def run(bench: Bench) -> None:
    traces = {
        name: _trace(name, bench.seeded_weights)
        for name in networks.REPOSITORIES
        if bench.wants(name)
    }
    for device in bench.devices:
        _time_empty(bench.table(f"{_CALLS:,} times empty and release", device), device)
        title = f"Peak reserved for the activations of {_PICTURES} pictures of varying size"
        table = bench.table(title, device, unit="KiB")
        for name, trace in traces.items():
            _measure_trace(table, device, name, trace)


def _time_empty(table: Table, device: devmem.Device) -> None:
    def ours() -> Callable[..., Any]:
        return device.reopen().empty

    def pyopencl() -> Callable[..., Any]:
        import pyopencl.array

        queue, pool = _pyopencl_pool()
        return partial(pyopencl.array.empty, queue, allocator=pool)

    for label, shapes, live in (
        ("4 KiB", [(32, 32)], 100),
        ("8 MiB", [(2048, 1024)], 100),
        ("50 sizes", [(k, 100) for k in range(1, 51)], 100),
        ("2,000 sizes", [(k, 100) for k in range(1, 2001)], 100),
        ("10,000 sizes of 4 axes", [(1, 3, 8 + k // 100, 8 + k % 100) for k in range(10_000)], 100),
        ("4 KiB", [(32, 32)], 100_000),
        ("50 sizes", [(k, 100) for k in range(1, 51)], 100_000),
        ("2,000 sizes", [(k, 100) for k in range(1, 2001)], 100_000),
    ):
        table.compare(
            f"{label}, {live:,} live",
            ours=partial(_churn, ours, shapes, live),
            peers={"pyopencl": partial(_churn, pyopencl, shapes, live)},
            check=None,
        )


def _churn(prepare: Callable[[], Callable[..., Any]], shapes: list[Any], live: int) -> Run:
    empty, dtype, rng = prepare(), np.dtype("float32"), random.Random(0)
    # Every other one is dropped, so that there are as many holes as live blocks.
    held = [empty((rng.randrange(1, 256),), dtype) for _ in range(2 * live)][::2]
    sequence = rng.choices(shapes, k=_CALLS)

    def churn() -> object:
        for shape in sequence:
            empty(shape, dtype)
        return held

    return churn


def _pyopencl_pool() -> tuple[Any, Any]:
    import pyopencl
    import pyopencl.tools

    try:
        context = pyopencl.Context([devmem.device("opencl").adapter.handle])
    except devmem.Error as error:
        raise NotMeasured(str(error)) from error
    queue = pyopencl.CommandQueue(context)
    return queue, pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))


def _measure_trace(table: Table, device: devmem.Device, name: str, trace: Trace) -> None:
    with device.reopen() as own:
        for _ in _replay(trace, own.allocate):
            pass
        stats = own.stats()
    peers = {}
    if "opencl" in {found.backend for found in devmem.devices()}:
        _, pool = _pyopencl_pool()
        peers["pyopencl"] = max(pool.managed_bytes for _ in _replay(trace, pool.allocate)) // 1024
    notes = {
        "peak use": f"{stats.peak // 1024:,} KiB",
        "reserved / use": f"{stats.peak_reserved / stats.peak:.3f}",
        "requests": f"{sum(size is not None for _, size in trace):,}",
        "to the driver": f"{stats.driver_allocations:,}",
    }
    table.add(name, ours=stats.peak_reserved // 1024, peers=peers, notes=notes)


def _replay(trace: Trace, allocate: Callable[[int], Any]) -> Iterator[None]:
    live = {}
    for name, size in trace:
        if size is None:
            del live[name]
        else:
            live[name] = allocate(size)
            yield


def _trace(name: str, seeded: bool, seed: int = 0) -> Trace:
    """What an eager framework asks for: each node's result, until its last use. Logits are kept."""
    import onnx
    from onnx.shape_inference import infer_shapes

    model = onnx.load(networks.model_path(name, seeded=seeded))
    graph, rng = model.graph, random.Random(seed)
    for weight in graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT:
            weight.ClearField("raw_data")  # shapes follow without the values
    last_use = {value: node for node in graph.node for value in node.input}
    image, trace = graph.input[0], Trace()
    for picture in range(_PICTURES):
        shape = 1, 3, rng.choice(_SIDES), rng.choice(_SIDES)
        for dimension, extent in zip(image.type.tensor_type.shape.dim, shape, strict=True):
            dimension.dim_value = extent
        inferred = infer_shapes(model, strict_mode=True, data_prop=True).graph
        sizes = {
            value.name: 4 * int(np.prod([x.dim_value for x in value.type.tensor_type.shape.dim]))
            for value in (*inferred.input, *inferred.value_info, *inferred.output)
        }
        trace.append((image.name, sizes[image.name]))
        for node in graph.node:
            trace += [(x if x in last_use else f"{x} {picture}", sizes[x]) for x in node.output]
            dying = (x for x in dict.fromkeys(node.input) if x in sizes and last_use[x] is node)
            trace += [(value, None) for value in dying]
    return trace
