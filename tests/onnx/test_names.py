"""Profiles, memory maps and errors name a model's nodes, with their shapes."""

import numpy as np
import pytest
from onnx_support import normal, parse

import devmem
from devmem.errors import ShapeError


@pytest.fixture
def program(cpu):
    model = parse(
        """(float[1, C, H, W] x) => (float[] y) {
            [stem] a = Conv(x, w)
            [norm] b = BatchNormalization(a, v, v, v, v)
            [active] c = Relu(b)
            [pool] y = MaxPool<kernel_shape=[2, 2]>(c) }""",
        w=normal(4, 2, 3, 3),
        v=np.ones(4, np.float32),
    )
    return devmem.onnx.load(model, cpu, shapes={"x": (1, 2, 8, 8)})


@pytest.mark.parametrize("sides", [[8], [8, 9, 12]], ids=["fixed", "symbolic"])
def test_profiles_and_maps(program, sides):
    for side in sides:
        program(normal(1, 2, side, side))
    profile, n = program.profile(repeats=1), sides[-1]
    assert [name.partition(",")[0] for name in profile.operators if name != "result"] == [
        "Conv node 'stem'",
        "MaxPool node 'pool'",
    ]
    shapes = f"1x4x{n - 2}x{n - 2} -> 1x4x{n - 3}x{n - 3}"
    assert profile.shapes["MaxPool node 'pool'"] == shapes
    assert shapes in repr(profile) and shapes in str(profile.trace())
    names = [buffer.name for buffer in program.memory_map().buffers]
    assert any(name.startswith("Conv node 'stem'") and "float32[" in name for name in names)


def test_an_error_gives_the_shapes_of_the_inputs(program):
    with pytest.raises(ShapeError, match=r"'stem' of float32\[1, 3, 8, 8\], float32\[4, 2, 3, 3\]"):
        program(normal(1, 3, 8, 8))
