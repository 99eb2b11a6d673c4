"""Weights are packed into a file one at a time, and then mapped or uploaded from there."""

import numpy as np
import pytest

import devmem
from devmem import ops
from devmem.errors import InvalidModel
from devmem.memory.weight_file import WeightFile
from devmem.runtime.packing import move_to_file
from devmem.runtime.pools import Managers
from devmem.runtime.program import BuiltProgram

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((8, 256, 256), np.float32) / 16
BIAS, X = RNG.standard_normal(256, np.float32), RNG.standard_normal((5, 256), np.float32)


def layers(x, relu=ops.relu):
    for weights in WEIGHTS:
        x = relu(x @ weights + BIAS)
    return x


def test_constants_come_from_a_file_and_count_like_any_others(device):
    program = devmem.compile(layers, X, device=device)
    program(X)
    (executable,) = program.executables()
    with device.reopen() as own:
        move_to_file(own, executable, known := {})
        assert own.stats().in_use == 0 and own.stats().peak < WEIGHTS.nbytes / 2
        assert len({slot.stored.file for slot in executable.slots("constant")}) == 1 < len(known)
        manager = devmem.MemoryManager(own)
        loaded = BuiltProgram(program.inputs, Managers(manager, manager))
        loaded.add(executable)
        expected = layers(X, lambda x: np.maximum(x, 0))
        np.testing.assert_allclose(loaded(X).numpy(), expected, atol=1e-4)
        (held,) = (x.nbytes for x in own.holders() if x.name == "constants")
        assert WEIGHTS.nbytes <= held <= program.memory.constant_bytes + 4096


@pytest.mark.parametrize("preadv", [True, False])
def test_a_file_is_read_at_any_offset(tmp_path, monkeypatch, preadv):
    if not preadv:
        monkeypatch.delattr("os.preadv", raising=False)
    content = RNG.integers(0, 256, 700_000, np.uint8)
    content.tofile(tmp_path / "weights")
    with open(tmp_path / "weights", "rb") as file:
        weights = WeightFile(file, "weights")
    found = b"".join(piece.tobytes() for _, piece in weights.pieces(70_001, 600_000))
    assert found == content[70_001:670_001].tobytes()
    with pytest.raises(InvalidModel, match="cut short"):
        weights.read_into(699_999, np.empty(2, np.uint8))
