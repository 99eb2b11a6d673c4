"""OpenVINO on the CPU, held to float32: left alone, it computes in bfloat16 where it can."""

import sys
from pathlib import Path

from benchmarks.harness import Run
from benchmarks.runtimes.common import Inputs, listed


def openvino_cpu(model: Path, inputs: Inputs, threads: int) -> Run:
    # Its converter, which is not needed here, reports each import over the network.
    sys.modules.setdefault("openvino.tools.ovc", None)
    import openvino

    feed = listed(inputs)
    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({number: list(array.shape) for number, array in enumerate(feed)})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may leave some of those threads unused
        "ENABLE_CPU_PINNING": False,  # which would also pin the contenders that run after it
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True)[0]
