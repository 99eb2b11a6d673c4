"""A loaded model keeps its weights out of memory, and no longer depends on its file."""

import pickle
import tracemalloc

import numpy as np
import onnx
import psutil
import pytest
from google.protobuf.message import DecodeError
from onnx_support import normal, parse, reference

import devmem
from devmem.errors import InvalidModel
from devmem.onnx import parsing

W = normal(1200, 1000) / 30
X = normal(40, 1200, seed=1)


def product(opset=17, w=W):
    text = "(float[N, K] x) => (float[N, M] y) { y = MatMul(x, w) }"
    model = parse(text, opset, w=w, unused=np.float32([]))
    del model.opset_import[1:]
    return model


@pytest.fixture
def path(tmp_path):
    onnx.save(product(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def check(program):
    np.testing.assert_allclose(program(X).numpy(), reference(product(), X)[0], 0, 1e-4)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("fate", ["overwritten", "truncated", "deleted"])
def test_the_file_may_change_after_loading(cpu, tmp_path, fate, external):
    onnx.save(product(), tmp_path / "m.onnx", save_as_external_data=external)
    program = devmem.onnx.load(tmp_path / "m.onnx", cpu)
    for file in [*tmp_path.iterdir()]:
        if fate == "deleted":
            file.unlink()
        else:
            file.write_bytes(bytes(file.stat().st_size if fate == "overwritten" else 0))
    check(program)
    check(pickle.loads(pickle.dumps(program)))


def test_weights_are_read_once_and_then_leave_memory(cpu, path):
    devmem.onnx.load(path, cpu, shapes={"x": X.shape})  # for the imports and the traced kernels
    tracemalloc.start()
    try:
        program = devmem.onnx.load(path, cpu, shapes={"x": X.shape})
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 0.2 * W.nbytes and peak < 1.2 * W.nbytes
    check(program)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux reports each mapping's resident bytes")
def test_packing_leaves_one_copy_resident_and_no_named_file(cpu, path, monkeypatch):
    cache = path.with_name("cache")
    monkeypatch.setenv("DEVMEM_CACHE", str(cache))
    program = devmem.onnx.load(path, cpu)
    check(program)
    mappings = (x for x in psutil.Process().memory_maps() if x.path.startswith(str(cache)))
    originals, packed = sorted(mappings, key=lambda x: x.rss)
    assert originals.size >= W.nbytes and originals.rss == 0 and packed.rss < 1.1 * W.nbytes
    assert not any(each.is_file() for each in cache.iterdir())


def test_weights_stay_in_memory_without_a_cache_folder(cpu, path, monkeypatch):
    monkeypatch.setenv("DEVMEM_CACHE", str(path / "below a file"))
    check(devmem.onnx.load(path, cpu))


def test_an_old_opset_gets_the_weights(cpu, path):
    onnx.save(product(opset=7), path)
    check(devmem.onnx.load(path, cpu))


def test_weights_of_the_wrong_length(cpu, path):
    model = product()
    model.graph.initializer[0].dims[1] += 1
    onnx.save(model, path)
    with pytest.raises(InvalidModel, match="'w' cannot be read"):
        devmem.onnx.load(path, cpu)


def variants():
    """A file, then files with fields that occur twice, then damaged ones."""
    model = product(w=W[:2])
    content = model.SerializeToString()
    yield content
    yield content + content
    start = content.index(W[:2].tobytes())
    stop = start + W[:2].nbytes
    # The same length, with some of the data made into a second raw_data, before or after the rest.
    shorter, second = b"\x4a\xbc\x3e" + content[start : stop - 4], b"\x4a\x02ab"
    yield content[: start - 3] + shorter + second + content[stop:]
    yield content[: start - 3] + second + shorter + content[stop:]
    for at in [*range(start), *range(stop, len(content))]:
        yield content[:at]
        for byte in (0, 0x0B, 0x2A, 0x4A, 0x80, 0xFF):
            yield content[:at] + bytes([byte]) + content[at + 1 :]


def test_parsing_agrees_with_protocol_buffers():
    left_out = 0
    for content in variants():
        array = np.frombuffer(content, np.uint8)
        try:
            expected = onnx.ModelProto.FromString(content)
        except DecodeError:
            with pytest.raises(InvalidModel, match="damaged"):
                parsing.parse(array, "The model")
            continue
        model, raw = parsing.parse(array, "The model")
        for position, data in raw.items():
            model.graph.initializer[position].raw_data = bytes(data)
        assert model == expected
        left_out += len(raw)
    assert left_out > 100
