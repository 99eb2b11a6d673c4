"""A model whose weights exceed lavapipe's heap of 2 GiB runs under a `total_limit`."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import devmem

WIDTH, LAYERS, LIMIT = 8192, 9, 64 << 20


def write_model(folder, x):
    """Return NumPy's result. The weights are whole numbers, whose sums are exact in any order."""
    numbers = np.random.default_rng(0).integers(-1, 2, WIDTH * WIDTH + LAYERS, np.int8)
    nodes, tensors = [], []
    with (folder / "data").open("wb") as file:
        for k in range(LAYERS):
            weights = numbers[k : k + WIDTH * WIDTH].astype(np.float32).reshape(WIDTH, WIDTH)
            tensor = TensorProto(name=f"w{k}", data_type=TensorProto.FLOAT, dims=weights.shape)
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="data")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            weights.tofile(file)
            tensors.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"x{k}", f"w{k}"], [f"sums{k}"]))
            nodes.append(helper.make_node("Sign", [f"sums{k}"], [f"x{k + 1}"]))
            x = np.sign(sums := x @ weights)
    names = "x0", f"sums{LAYERS - 1}"
    first, last = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, x.shape)] for n in names)
    graph = helper.make_graph(nodes, "layers", first, last, tensors)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets), folder / "model.onnx")
    return sums


@pytest.mark.huge
def test_weights_of_more_than_2_gib_run_from_the_model_and_from_its_saved_file(device, tmp_path):
    x = np.random.default_rng(1).integers(-1, 2, (2, WIDTH)).astype(np.float32)
    expected = write_model(tmp_path, x)
    with device.reopen() as own:
        program = devmem.onnx.load(tmp_path / "model.onnx", own, total_limit=LIMIT)
        np.testing.assert_array_equal(program(x).numpy(), expected)
        program.save(tmp_path / "model.devmem")
        assert own.stats().peak <= LIMIT
    assert (tmp_path / "model.devmem").stat().st_size > 2 << 30
    with device.reopen() as own:
        program = devmem.load(tmp_path / "model.devmem", own, total_limit=LIMIT)
        np.testing.assert_array_equal(program(x).numpy(), expected)
        assert own.stats().peak <= LIMIT
    for file in tmp_path.iterdir():  # pytest keeps the folders of its last runs
        file.unlink()
