"""For `.ci/saved`: ONNX Runtime runs two classifiers here, and their saved files run on Arm."""

import importlib.util
import platform
import sys

import numpy as np


def prepare():
    import onnx
    import onnxruntime
    from onnxruntime import quantization

    from devmem.demo import networks

    model = onnx.load(networks.model_path("mobilenetv3_small", seeded=True))
    graph = model.graph
    graph.node.append(onnx.helper.make_node("Identity", [graph.output[0].name], ["scores"]))
    graph.output[0].name = "scores"
    onnx.save(model, "classifier.onnx")
    images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)
    (scores,) = onnxruntime.InferenceSession("classifier.onnx").run(None, {"image": images})
    images[0].tofile("image.f32")

    text = """<ir_version: 8, opset_import: ["": 17]>
        dense (float[4, 96] x) => (float[4, 10] y) { y = MatMul(x, w) }"""
    dense, x = onnx.parser.parse_model(text), images[0, 0, :4, :96].copy()
    dense.graph.initializer.append(onnx.numpy_helper.from_array(images[1, 0, :96, :10], "w"))
    quantization.quantize_dynamic(dense, "quantized.onnx", reduce_range=True)
    (y,) = onnxruntime.InferenceSession("quantized.onnx").run(None, {"x": x})
    np.savez("expected.npz", images=images, scores=scores, x=x, y=y)


def agree(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def compare():
    agree(np.fromfile("scores.f32", np.float32), np.load("expected.npz")["scores"][0])
    print("The C program agrees with ONNX Runtime.")


def check():
    import format_samples

    import devmem

    assert platform.machine() == "aarch64"
    assert not any(map(importlib.util.find_spec, ["llvmlite", "onnx", "psutil"]))
    expected, program = np.load("expected.npz"), devmem.load("classifier.devmem")
    assert program.device.name == "cortex-a76", program.device.name
    for batch in (1, 2):
        agree(program(expected["images"][:batch]).numpy(), expected["scores"][:batch])
    agree(devmem.load("quantized.devmem")(expected["x"]).numpy(), expected["y"])
    assert format_samples.own()
    for path in format_samples.own():
        format_samples.check(devmem.load(path))
    print("The saved programs agree with ONNX Runtime on a Cortex-A76, without llvmlite.")


if __name__ == "__main__":
    {"prepare": prepare, "compare": compare, "check": check}[sys.argv[1]]()
