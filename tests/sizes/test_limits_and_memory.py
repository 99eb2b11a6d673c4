"""Symbolic programs with users' kernels, on narrow devices, and in their managers' pools."""

import numpy as np
import pytest

import devmem
import devmem_shaders as kl
from devmem import Spec, errors, ops
from devmem.memory.manager import MemoryManager

RNG = np.random.default_rng(0)
WEIGHTS = RNG.integers(-2, 3, (16, 16)).astype("f4")


def numbers(*shape):
    return RNG.integers(-3, 4, shape).astype("f4")


def layers(x):
    hidden = ops.relu(x @ WEIGHTS)
    return ops.sum(hidden @ WEIGHTS * ops.max(hidden, 0), 1)


def check_layers(program, rows):
    x = numbers(rows, 16)
    hidden = (x @ WEIGHTS).clip(0)
    assert np.array_equal(program(x).numpy(), (hidden @ WEIGHTS * hidden.max(0)).sum(1))


@devmem.kernel
def add_twice(out, x):
    i = kl.index()
    out[i] += x[i]
    out[i] += x[i]


def test_a_users_kernel_serves_every_size(device, compiles):
    def function(x):
        y, z = x + 1, x + 2
        add_twice(y, x, grid=x.shape)
        add_twice(z, z, grid=x.shape)
        return y + z

    program = devmem.compile(function, Spec(range(2, 99)), device=device)
    for x in map(numbers, (2, 7, 64, 98)):
        assert np.array_equal(program(x).numpy(), 7 * x + 9)
    assert not compiles and len(program.variants) == 1


def test_a_grid_that_overruns_only_at_a_later_size_is_refused(cpu):
    program = devmem.compile(lambda x: add_twice(x, x + 1, grid=5) or x, Spec(9), device=cpu)
    for length in (9, 8, 5):
        program(numbers(length))
    with pytest.raises(errors.OutOfRange, match="Launch a smaller grid"):
        program(numbers(4))


def test_inputs_may_be_unaligned_or_share_memory(device):
    program = devmem.compile(
        lambda a, b: add_twice(a, b * 2, grid=a.shape), Spec(8), Spec(8), device=device
    )
    for start, length in [(0, 8), (0, 21), (1, 13), (3, 40), (0, 9), (2, 33)]:
        data = numbers(100)
        whole = device.tensor(data)
        a, b = (
            devmem.Tensor(device, (length,), whole.dtype, whole.region.subregion(4 * k, 4 * length))
            for k in (start, 50)
        )
        program(a, b)
        data[start:][:length] += 4 * data[50:][:length]
        assert np.array_equal(whole.numpy(), data)
        with pytest.raises(errors.InvalidArgument, match="shares memory"):
            program(a, a)


def test_conditions_may_pass_64_bits(cpu):
    def function(x):
        n = x.shape[0]
        return x + (1 if n * n * n * n * n * n % 7 == 1 else 2)

    program = devmem.compile(function, Spec(3), device=cpu)
    for length in (3, 4, 5000, 7000):
        assert program(np.zeros(length, "f4")).numpy()[-1] == (1 if length % 7 else 2)


@pytest.mark.parametrize("compiled", [True, False])
def test_plain_sizes_serve_what_symbolic_kernels_cannot_bind(cpu, compiled):
    def shrink(x):
        return ops.resize(x, (4, 64), mode="linear", antialias=True)

    with cpu.reopen(max_binding=256 << 10) as narrow:
        run = devmem.compile(shrink, Spec((1, 1, 30, 64)), device=narrow) if compiled else shrink
        for height in (30, 40, 1200):
            x = numbers(1, 1, height, 64)
            expected = shrink(cpu.tensor(x)).numpy()
            assert np.allclose(run(narrow.tensor(x)).numpy(), expected, atol=1e-5)


def test_no_dispatch_passes_a_limit(device, monkeypatch):
    with device.reopen(max_binding=16 << 10, max_groups=3) as narrow:
        driver, seen = narrow.connection.driver, []
        monkeypatch.setattr(driver, "takes_tables", False)
        for name in ("launch", "record"):
            hook = getattr(driver, name)
            monkeypatch.setattr(driver, name, lambda *x, hook=hook: seen.extend(x[-1]) or hook(*x))
        program = devmem.compile(layers, Spec((5, 16)), device=narrow)
        for rows in (5, 9, 255, 256, 257, 700, 30):
            check_layers(program, rows)
        assert 0 < max(x.groups for x in seen) <= 3
        assert max(binding[2] for x in seen for binding in x.bindings) <= 16 << 10


@pytest.mark.parametrize("lifetimes", ["offset", "blob"])
@pytest.mark.parametrize("managers", [1, 2])
def test_the_memory_report_is_the_peak_at_each_larger_size(cpu, lifetimes, managers):
    with cpu.reopen() as device:
        own = [MemoryManager(device, lifetimes=lifetimes) for _ in range(managers)]
        program = devmem.compile(layers, Spec((3, 16)), manager=own[0], scratch_manager=own[-1])
        for rows in (3, 10, 77, 1000):
            check_layers(program, rows)
            device.reset_peaks()
            program(device.tensor(numbers(rows, 16)))
            assert device.stats().peak == program.memory.total_bytes
            assert program.memory.pool_bytes == sum(x.pool_bytes for x in own)
        check_layers(program, 50)


def test_a_frozen_manager_serves_the_ranges_of_all_its_programs(cpu, compiles):
    manager = MemoryManager(cpu)
    short, long = (
        devmem.compile(layers, Spec((range(1, n), 16)), manager=manager) for n in (9, 300)
    )
    manager.freeze()
    size = manager.pool_bytes
    for rows in (1, 8, 3):
        check_layers(short, rows)
        check_layers(long, 37 * rows)
    assert not compiles
    check_layers(short, 200)
    with pytest.raises(errors.InvalidState, match="frozen"):
        long(numbers(1 << 16, 16))
    check_layers(long, 299)
    assert manager.pool_bytes_with([]) == size


@pytest.mark.parametrize("options", [{"precision": "float16"}, {"tune": True}], ids=str)
def test_options_profiles_and_maps_follow_the_latest_shape(cpu, options):
    program = devmem.compile(layers, Spec((range(2, 40), 16)), device=cpu, **options)
    for rows in (30, 5):
        check_layers(program, rows)
        top = max(x.offset + x.size for x in program.memory_map().buffers)
        assert top == program.memory.pool_bytes
        assert f"{rows}, 16" in str(program.schedule().shapes)
        assert program.profile(repeats=1)


@devmem.kernel
def count(out, x):
    total = kl.variable(0.0)
    for i in kl.loop(x.shape[0]):
        total += x[i]
    out[0] = total


def test_a_loop_that_outgrows_its_budget_is_refused(cpu):
    def function(x):
        out = x.device.empty(1, "float32")
        count(out, x, grid=1)
        return out

    with cpu.reopen(loop_budget=1000) as device:
        program = devmem.compile(function, Spec(3), device=device)
        for length in (3, 4, 70, 900):
            assert program(np.ones(length, "f4")).numpy() == length
        with pytest.raises(errors.LimitExceeded, match="allows 1,000"):
            program(np.ones(1001, "f4"))
        assert program(np.ones(5, "f4")).numpy() == 5
