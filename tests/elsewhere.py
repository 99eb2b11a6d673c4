"""A small ONNX network for `.ci/systems`: ONNX Runtime runs it here, and devmem on each system."""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

NETWORK = """
<ir_version: 8, opset_import: ["": 17]>
network (float[1, 3, 24, 24] x) => (float[1, 10] scores, int32[1, 6, 22, 22] sums) {
    stem = Conv <pads = [1, 1, 1, 1]> (x, stem_weights)
    active = Relu(stem)
    mixed = Conv <pads = [1, 1, 1, 1]> (active, mixed_weights)
    residual = Add(mixed, active)
    depthwise = Conv <group = 32, strides = [2, 2]> (residual, depthwise_weights)
    gated = HardSwish(depthwise)
    pooled = MaxPool <kernel_shape = [3, 3], strides = [4, 4]> (gated)
    flat = Flatten(pooled)
    logits = Gemm(flat, head_weights)
    scores = Softmax(logits)
    bytes = QuantizeLinear(x, scale, zero)
    sums = ConvInteger(bytes, byte_weights, zero)
}"""
SHAPES = {"stem": (32, 3, 3, 3), "mixed": (32, 32, 3, 3), "depthwise": (32, 1, 3, 3)}


def prepare():
    import onnx.parser
    import onnxruntime

    random = np.random.default_rng(0)
    constants = {
        f"{name}_weights": np.float32(random.normal(0, np.prod(shape[1:]) ** -0.5, shape))
        for name, shape in SHAPES.items()
    }
    constants["head_weights"] = np.float32(random.normal(0, 0.05, (288, 10)))
    constants["byte_weights"] = random.integers(0, 256, (6, 3, 3, 3), np.uint8)
    constants |= {"scale": np.array(2**-6, np.float32), "zero": np.array(120, np.uint8)}
    model = onnx.parser.parse_model(NETWORK)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in constants.items())
    onnx.save(model, "network.onnx")
    x = np.float32(random.normal(size=(1, 3, 24, 24)))
    scores, sums = onnxruntime.InferenceSession("network.onnx").run(None, {"x": x})
    np.savez("expected.npz", x=x, scores=scores, sums=sums)


def check(backend, expected_device, report):
    """Also checks that the suite ran on the intended system, and not on the host's own."""
    import devmem

    assert Path(devmem.__file__).parent.parent.name == "installed", devmem.__file__
    device = devmem.device(backend)
    checked = json.loads(Path(report).read_bytes())["devices"]
    for name, driver in [(device.name, device.adapter.driver)] + [
        (facts["name"], facts["driver"]) for facts in checked
    ]:
        assert re.search(expected_device, f"{name} {driver}"), (expected_device, name, driver)

    expected = np.load("expected.npz")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        devmem.onnx.load("network.onnx", device=device).save(saved := Path(folder, "network"))
        cached = devmem.onnx.load("network.onnx", device=device)
        assert type(cached).__name__ == "CachedModel"
        for program in (cached, devmem.load(saved, device)):
            scores, sums = program(expected["x"])
            np.testing.assert_allclose(scores.numpy(), expected["scores"], rtol=1e-4)
            np.testing.assert_array_equal(sums.numpy(), expected["sums"])
    print(f"A small network agrees with ONNX Runtime on {device.name}, under {sys.platform}.")


if __name__ == "__main__":
    {"prepare": prepare, "check": check}[sys.argv[1]](*sys.argv[2:])
