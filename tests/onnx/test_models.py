"""Whole networks agree with ONNX Runtime. `--full` runs all of them on every backend."""

import os

import numpy as np
import onnx_zoo as zoo
import pytest
from onnx_support import cosine, normal, reference

import devmem
from benchmarks.runtimes.with_onnxruntime import quantized_model
from benchmarks.zoo import CASES, NotExported
from devmem.demo import networks
from devmem.demo.light import light

LARGEST = ["bvlc_alexnet", "inception_v2", "resnet50", "vgg19", "zfnet512"]
LIGHT = ["densenet121", "inception_v1", "shufflenet", "squeezenet"]
LIGHT += [pytest.param(name, marks=pytest.mark.longest) for name in LARGEST]
MIB = 1 << 20


def check(result, expected, precision):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if precision == "float32":
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-3)
    else:
        assert cosine(result, expected) >= {"float16": 0.999, "8 bits": 0.99}[precision]
        if expected.ndim != 3:
            assert np.array_equal(result.argmax(1), expected.argmax(1))


@pytest.fixture(autouse=True)
def trimmed(device):
    yield
    device.trim()


@pytest.mark.long
@pytest.mark.parametrize(
    "precision", ["float32", pytest.param("float16", marks=pytest.mark.longest)]
)
@pytest.mark.parametrize("name", LIGHT)
def test_light_networks(device, name, precision):
    model, x = light(name), normal(1, 3, 224, 224)
    (expected,) = reference(model, x)
    assert 0.05 < expected.std() < 50, "the seeded weights make the tolerance meaningless"
    check(devmem.onnx.load(model, device, precision=precision)(x).numpy(), expected, precision)


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["resnet18", pytest.param("resnet50", marks=pytest.mark.longest), "mobilenetv3_small"]
)
def test_classifiers_in_f16(device, network, name):
    path = network(name)
    full, half = (devmem.onnx.load(path, device, precision=p) for p in ("float32", "float16"))
    for photo in map(zoo.photo, ("chelsea", "coffee")):
        check(half(photo).numpy(), reference(path, photo)[0], "float16")
    assert half.memory.constant_bytes <= 0.55 * full.memory.constant_bytes
    assert half.memory.pool_bytes <= 0.6 * full.memory.pool_bytes


@pytest.fixture(scope="session", params=["QOperator QUInt8", "QDQ QInt8"])
def quantized_resnet(request, network, tmp_path_factory):
    samples = [{"image": zoo.photo(each)} for each in ("chelsea", "coffee", "astronaut")]
    target = tmp_path_factory.mktemp("models") / "resnet18.onnx"
    return quantized_model(network("resnet18"), target, *request.param.split(), samples)


@pytest.mark.long
def test_quantized_resnet(device, quantized_resnet):
    program = devmem.onnx.load(quantized_resnet, device)
    for photo in map(zoo.photo, ("chelsea", "coffee")):
        check(program(photo).numpy(), reference(quantized_resnet, photo)[0], "8 bits")
    assert program.memory.constant_bytes < 12 * MIB, "the weights did not stay in 8 bits"


@pytest.fixture(scope="session")
def minilm(request):
    if request.config.getoption("seeded_weights"):
        pytest.skip("MiniLM needs a download, and --seeded-weights was given")
    try:
        return networks.download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except networks.DownloadFailed as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


@pytest.mark.long
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_minilm_at_several_lengths_with_one_copy_of_its_weights(device, minilm, precision):
    before = device.stats().in_use
    program = devmem.onnx.load(minilm, device, precision=precision)
    for shape in [(1, 7), (2, 33), (1, 128)]:
        ids = np.random.default_rng(0).integers(0, 30522, shape)
        mask = (np.arange(ids.size).reshape(shape) < ids.size - 3).astype(np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
        check(program(**inputs).numpy(), reference(minilm, **inputs)[0], precision)
    weights = minilm.stat().st_size * np.dtype(precision).itemsize / 4
    assert device.stats().in_use - before < 1.1 * weights


@pytest.mark.long
def test_a_token_outside_minilms_vocabulary_names_its_node(device, minilm):
    program, ids = devmem.onnx.load(minilm, device), np.array([[101, 7592, 50_000, 102, 0, 0, 0]])
    others = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    with pytest.raises(devmem.errors.OutOfRange, match=r"word_embeddings/Gather.* It is 50,000"):
        program(ids, **others).numpy()
    valid = {"input_ids": ids % 30_000, **others}
    check(program(**valid).numpy(), reference(minilm, **valid)[0], "float32")


@pytest.mark.long
def test_smollm2_in_f16(device):
    try:
        path = CASES["smollm2_prompt"].path
    except NotExported as error:
        pytest.skip(str(error))
    ids = np.array([[1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198]])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    inputs["position_ids"] = 3000 + np.arange(ids.size)[np.newaxis]
    for name in (f"past_key_values.{k}.{part}" for k in range(30) for part in ("key", "value")):
        inputs[name] = np.zeros((1, 3, 0, 64), np.float32)
    shapes = {name: x.shape for name, x in inputs.items()}
    logits, *_ = devmem.onnx.load(path, device, shapes=shapes, precision="float16")(**inputs)
    check(logits.numpy(), reference(path, **inputs)[0], "float16")
