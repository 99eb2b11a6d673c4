"""OpenVINO on the CPU, held to float32: left alone, it computes in bfloat16 where it can."""

import sys
from pathlib import Path

from benchmarks.harness import NotMeasured, Run
from benchmarks.runtimes.common import Inputs, named


def openvino_outputs(model: Path, inputs: Inputs, threads: int, fixed: bool = True) -> Run:
    # Its converter, which is not needed here, reports each import over the network.
    sys.modules.setdefault("openvino.tools.ovc", None)
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may leave some of those threads unused
        "ENABLE_CPU_PINNING": False,  # which would also pin the contenders that run after it
    }
    core = openvino.Core()
    try:
        network = core.read_model(model)
        feed = named(inputs, [each.any_name for each in network.inputs])
        if fixed:
            network.reshape({name: list(array.shape) for name, array in feed.items()})
        request = core.compile_model(network, "CPU", settings).create_infer_request()
        request.infer(feed)
    except RuntimeError as error:
        raise NotMeasured(f"it cannot run {model.parent.name}/{model.name}") from error
    return lambda: request.infer(feed, share_inputs=True).to_tuple()


def openvino_cpu(model: Path, inputs: Inputs, threads: int) -> Run:
    run = openvino_outputs(model, inputs, threads)
    return lambda: run()[0]
