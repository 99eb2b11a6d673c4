"""Compiling ends in plain data, and kernels go with their last user."""

import gc
import pickle
import pickletools
import threading

import numpy as np
import pytest
from probes import NUMBERS, plus_two, run_script

import devmem
from devmem import ops
from devmem.lru import Lru

RNG = np.random.default_rng(0)
TABLE, WEIGHTS = RNG.standard_normal((2, 32, 32), np.float32)
INDICES = RNG.integers(0, 32, 40)


def network(indices):
    return {"y": ops.relu(ops.gather(TABLE, indices) @ WEIGHTS) @ WEIGHTS}


@pytest.fixture
def counted(device, monkeypatch):
    """A device of its own, and the kernels that its driver holds."""
    with device.reopen() as own:
        driver = own.connection.driver
        load, release, held = driver.load, driver.release, []

        def loading(binaries):
            held.extend(kernels := load(binaries))
            return kernels

        monkeypatch.setattr(driver, "load", loading)
        monkeypatch.setattr(driver, "release", lambda x: (held.remove(x), release(x)))
        yield own, held


def test_an_executable_runs_in_a_process_without_the_compiler(device, tmp_path):
    program = devmem.compile(network, INDICES, device=device)
    program(INDICES)
    content = pickle.dumps((*program.executables(), INDICES), protocol=5)
    names = {x for _, x, _ in pickletools.genops(content) if isinstance(x, str)}
    packages = {name.split(".")[1] for name in names if name.startswith("devmem.")}
    assert "runtime" in packages and not packages & {"graph", "launch", "ops", "compiler"}
    assert not any(name.startswith("devmem_") for name in names)
    (tmp_path / "executable").write_bytes(content)
    run_script(f"""
        import pickle, numpy as np, devmem
        from devmem.runtime.pools import Managers
        from devmem.runtime.program import BuiltProgram
        with open({str(tmp_path / "executable")!r}, "rb") as file:
            executable, indices = pickle.load(file)
        device = devmem.device({device.id!r})
        manager = devmem.MemoryManager(device)
        inputs = {{"indices": devmem.Spec(indices.shape, indices.dtype)}}
        program = BuiltProgram(inputs, Managers(manager, manager))
        program.add(executable)
        result = program(indices)["y"]
        np.save({str(tmp_path / "y.npy")!r}, result.numpy())
    """)
    expected = np.maximum(TABLE[INDICES] @ WEIGHTS, 0) @ WEIGHTS
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-3)


def test_a_kernel_is_released_after_its_last_user(counted):
    device, held = counted
    first, second = (devmem.compile(plus_two, NUMBERS, device=device) for _ in range(2))
    results = [first(NUMBERS), second(NUMBERS)]
    assert len(held) == 1
    del first
    device.trim()
    assert len(held) == 1 and np.array_equal(second(NUMBERS).numpy(), NUMBERS + 2)
    results.append(second(NUMBERS))  # still queued when its program goes
    del second
    device.trim()
    assert not held and all(np.array_equal(x.numpy(), NUMBERS + 2) for x in results)


@pytest.mark.long
def test_kernels_and_their_code_level_off_over_many_shapes(counted):
    device, held = counted
    device.recent_builds = Lru(4)
    program = devmem.compile(lambda x: x[: len(x)] @ WEIGHTS, TABLE, device=device)  # pins
    for rows in range(2, 60):
        program(np.ones((rows, 32), np.float32))
    gc.collect()
    device.synchronize()
    assert 32 <= len(held) <= 32 + 4 and len(device.builds) <= 4


def test_the_cache_drops_what_was_used_longest_ago():
    cache = Lru(2)
    for key in "abac":
        cache.entry(key).append(key)
    assert cache.entry("a") == ["a", "a"] and cache.entry("b") == []


def test_other_threads_use_the_device_during_a_build(device, monkeypatch):
    with device.reopen() as own:
        x = own.tensor(NUMBERS)
        plus_two(x)
        driver = own.connection.driver
        binaries, seen = driver.binaries, []

        def building(modules):
            other = threading.Thread(target=lambda: seen.append(plus_two(x).numpy()), daemon=True)
            other.start()
            other.join(60)
            assert seen
            return binaries(modules)

        monkeypatch.setattr(driver, "binaries", building)
        assert np.array_equal((x * 3).numpy(), NUMBERS * 3)
        assert np.array_equal(seen[0], NUMBERS + 2)
