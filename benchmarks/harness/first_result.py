"""A script that takes one runtime to its first result, and reports the time and the peak memory.

It imports only NumPy beforehand, so that each runtime pays for all that it needs.
"""

import pickle
import sys
import time

import numpy as np


def nothing(model, feed, *_):
    return []


def _arrays(program, feed):
    results = program(**feed)
    arrays = [x.numpy(copy=False) for x in (results if isinstance(results, tuple) else [results])]
    return arrays, program


def saved(model, feed, threads, total_limit=None):
    import devmem

    return _arrays(devmem.load(model, total_limit=total_limit), feed)


def onnx_load(model, feed, threads):
    import devmem.onnx

    shapes = {name: array.shape for name, array in feed.items()}
    return _arrays(devmem.onnx.load(model, "cpu", shapes=shapes), feed)


def onnx_runtime(model, feed, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feed)


def openvino(model, feed, threads):
    # Its converter, which is not needed here, reports each import over the network.
    sys.modules.setdefault("openvino.tools.ovc", None)
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    return list(openvino.Core().compile_model(model, "CPU", settings)(feed).values())


def ncnn(model, feed, threads):
    import ncnn

    net = ncnn.Net()
    net.opt.use_vulkan_compute, net.opt.num_threads = False, threads
    net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
    net.load_param(f"{model}.param")
    net.load_model(f"{model}.bin")
    with net.create_extractor() as extractor:
        extractor.input("in0", ncnn.Mat(next(iter(feed.values()))[0]))
        return [np.array(extractor.extract("out0")[1])[np.newaxis]]


def main(runtime, model, inputs, outputs, *numbers):
    with open(inputs, "rb") as file:
        feed = pickle.load(file)
    start = time.perf_counter()
    results = globals()[runtime](model, feed, *map(int, numbers))
    seconds = time.perf_counter() - start
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    results, program = results if isinstance(results, tuple) else (results, None)
    with open(outputs, "wb") as file:
        pickle.dump((seconds, peak, results, program and program.memory.total_bytes), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
