"""A small network, as a function and as a model, with NumPy's results."""

import numpy as np
import onnx
import onnx.parser

from devmem import ops

RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((50, 32), np.float32)
WEIGHTS = RNG.standard_normal((32, 24), np.float32)


def network(ids):
    return ops.relu(ops.gather(TABLE, ids) @ WEIGHTS)


def expected(ids, table=TABLE, weights=WEIGHTS):
    return np.maximum(table[ids] @ weights, 0)


def ids_of(length):
    return np.random.default_rng(length).integers(0, 50, length)


def model(table=TABLE, weights=WEIGHTS):
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        network (int64[N] ids) => (float[N, M] y) {
            rows = Gather(table, ids)  product = MatMul(rows, weights)  y = Relu(product)
        }""")
    arrays = {"table": table, "weights": weights}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in arrays.items())
    return proto


def check(program, length, *arrays):
    found = program(ids := ids_of(length)).numpy()
    np.testing.assert_allclose(found, expected(ids, *arrays), atol=1e-3)
