"""Each parameter of each operator gets each hostile value. The outcome is a result or an Error."""

import inspect
import itertools
import traceback
from contextlib import suppress

import numpy as np
import pytest

import devmem
from devmem import Spec, ops
from devmem.compiler.control import FlowGraph

HOSTILE = [
    *(None, "x", -1, 0, 2**31, -(2**70), 1.5, np.nan, np.inf, 1j, object(), ..., {}),
    *((), (0, 0), (-1, 2**40), (1.5, None), ((1,), "x"), [[1, 2], [3]]),
    *(
        Spec(()),
        Spec((0, 0), "uint8"),
        Spec((2, 0, 2, 2)),
        Spec((2,) * 8, "int64"),
        Spec(3, "bool"),
    ),
]
PLAUSIBLE = [
    *(
        Spec((2, 2, 2, 2)),
        Spec((8, 8), "uint8"),
        Spec(2),
        Spec((2, 2)),
        Spec((2, 2, 2, 2), "int32"),
    ),
    *(Spec((8, 8, 3), "uint8"), Spec((2, 2, 2, 2), "uint8"), Spec((2, 2), "bool")),
    *(Spec((8, 8), "int16"), 2, 1, (2, 2), (1, 0), "float32"),
]
GREY, BATCH = Spec((8, 8), "uint8"), Spec((2, 2, 2, 2))
VOLUME = Spec((2,) * 5)
PERSON = ops.HogModel(ops.HogGeometry(), np.zeros(ops.HogGeometry().length, np.float32))
VALID = {
    "affine_grid": {"theta": Spec((1, 2, 3)), "size": (2, 2)},
    "compress": {"x": BATCH, "condition": np.ones(2, bool)},
    "gather_nd": {"x": BATCH, "indices": Spec((3, 2), "int64")},
    "non_max_suppression": {"boxes": Spec((1, 3, 4)), "scores": Spec((1, 2, 3))},
    "roi_align": {"x": BATCH, "regions": Spec((3, 4)), "images": Spec(3, "int64")},
    "scatter_elements": {"x": Spec(2), "indices": Spec(3, "int64"), "updates": Spec(3)},
    "scatter_nd": {"x": Spec(2), "indices": Spec((3, 1), "int64"), "updates": Spec(3)},
    "attention": dict.fromkeys("qkv", BATCH),
    "block_matmul": {"x": Spec(16), "w": GREY, "scales": Spec((8, 1))},
    "dequantize_blocks": {"w": GREY, "scales": Spec((8, 1))},
    "rotary_embedding": {"x": BATCH, "cos": Spec(1), "sin": Spec(1)},
    "batch_norm": {"x": BATCH} | dict.fromkeys(["scale", "bias", "mean", "variance"], Spec(2)),
    "canny": {"x": GREY, "low": 1, "high": 2},
    "concat": {"tensors": [np.ones(2, np.float32)] * 2},
    "cond": {"condition": Spec((), "bool"), "if_true": tuple, "if_false": tuple},
    "item": {"x": Spec((), "int32")},
    "scan": {"step": lambda state, row: (state, row), "state": Spec(2), "sequences": BATCH},
    "while_loop": {"condition": lambda x: x[0] > 0, "body": ops.negative, "state": Spec(2)},
    "convolve": {"x": GREY, "kernel": [[1, 2, 1]] * 3},
    "col2im": {"x": Spec((1, 4, 4)), "shape": (3, 3), "size": 2},
    "conv3d": {"x": VOLUME, "w": VOLUME},
    "conv_transpose3d": {"x": VOLUME, "w": VOLUME},
    "deform_conv": {"x": BATCH, "w": BATCH, "offsets": Spec((2, 8, 1, 1))},
    "einsum": {"equation": "ii", "operands": Spec((2, 2))},
    "gru": {"x": Spec((2, 2, 2)), "w": Spec((1, 6, 2)), "r": Spec((1, 6, 2))},
    "lstm": {"x": Spec((2, 2, 2)), "w": Spec((1, 8, 2)), "r": Spec((1, 8, 2))},
    "max_roi_pool": {"x": BATCH, "regions": Spec((2, 5)), "size": 2},
    "reverse_sequence": {"x": BATCH, "lengths": Spec(2, "int32")},
    "rnn": {"x": Spec((2, 2, 2)), "w": Spec((1, 2, 2)), "r": Spec((1, 2, 2))},
    "hog_detect": {"x": Spec((128, 64), "uint8"), "models": PERSON},
    "locally_connected": {"x": BATCH, "w": Spec((2, 2, 3, 2, 1, 1))},
    "optical_flow": dict.fromkeys(["old", "new"], Spec((64, 64), "uint8"))
    | {"points": Spec((2, 2))},
    "resize": {"x": BATCH, "sizes": (3, 3)},
    "stack": {"tensors": [np.ones(2, np.float32)] * 2},
    "valid_rectangle": {"function": ops.sobel, "shape": (8, 8)},
    "where": {"condition": Spec(2, "bool"), "a": Spec(2), "b": Spec(2)},
}
OPERATORS = [
    name for name in ops.__all__ if callable(x := getattr(ops, name)) and not inspect.isclass(x)
]


def trace(cpu, function, arguments):
    specs = {name: value for name, value in arguments.items() if isinstance(value, Spec)}

    def call(*tensors):
        named = arguments | dict(zip(specs, tensors, strict=True))
        if function is ops.einsum:  # whose operands have no names
            return function(named["equation"], named["operands"])
        if function in (ops.scan, ops.while_loop):  # whose last parameters take any number
            return function(*(named[name] for name in inspect.signature(function).parameters))
        named.pop("operands", None)
        return function(**named)

    graph = FlowGraph(cpu, [(x.shape, x.dtype, True) for x in specs.values()])
    graph.trace(call)


def valid_arguments(cpu, function, names):
    """Arguments that work. With any others, the first check could hide all later ones."""
    if function.__name__ in VALID:
        trace(cpu, function, VALID[function.__name__])
        return VALID[function.__name__]
    for values in itertools.islice(itertools.product(PLAUSIBLE, repeat=len(names)), 200):
        arguments = dict(zip(names, values, strict=True))
        with suppress(devmem.Error):
            trace(cpu, function, arguments)
            return arguments
    pytest.fail(f"No plausible arguments suit {function.__name__}. Add some to VALID.")


@pytest.mark.parametrize("name", OPERATORS)
def test_hostile_arguments_raise_nothing_but_errors(cpu, name):
    function = getattr(ops, name)
    parameters = inspect.signature(function).parameters
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    required = [
        x.name for x in parameters.values() if x.default is x.empty and x.kind not in variadic
    ]
    valid, escaped = valid_arguments(cpu, function, required), {}
    for parameter, value in itertools.product(parameters, HOSTILE):
        try:
            trace(cpu, function, valid | {parameter: value})
        except devmem.Error:
            pass
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            escaped[parameter, frame.filename, frame.lineno] = f"{parameter}={value!r}: {error!r}"
    assert not escaped, "\n".join(escaped.values())
