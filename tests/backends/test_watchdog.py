"""Submissions stay short. Devices are given a speed, so that no test depends on a clock."""

import numpy as np
import pytest
from probes import NUMBERS, VulkanCalls, first_device, increment, random_bytes

import devmem
import devmem_shaders as kl
from devmem import ops
from devmem.launch import speed
from devmem.launch.steps import steps_of
from devmem.vendor import MOST_GATHERED
from devmem_conformance.broken.simulator import simulated_device
from devmem_shaders.analysis import Work

RNG = np.random.default_rng(0)
FILTERS = RNG.standard_normal((24, 8, 3, 3), np.float32)
IMAGE = RNG.standard_normal((1, 8, 40, 41), np.float32)
ROUNDS = 1000


def give_speed(monkeypatch, operations):
    monkeypatch.setattr("devmem.launch.steps.speed_of", lambda _: Work(*[operations] * 3))


def watch(device, monkeypatch):
    """A list that gains, for each submission, the workgroups of its dispatches or bytes copied."""
    submissions, recordings = [[]], {}
    driver = device.connection.driver
    hooks = {name: getattr(driver, name) for name in ("launch", "record", "replay", "signal")}
    copy = driver.copy

    def note(name, *args):
        result = hooks[name](*args)
        if name == "record":
            recordings[id(result)] = args[0]
        elif name == "signal":
            submissions.extend([[]] if submissions[-1] else [])
        else:
            dispatches = args[1] if name == "launch" else recordings[id(args[1])]
            submissions[-1] += [dispatch.groups for dispatch in dispatches]
        return result

    for name in hooks:
        monkeypatch.setattr(driver, name, lambda *args, name=name: note(name, *args))
    monkeypatch.setattr(
        driver, "copy", lambda *args: submissions[-1].append(args[-1]) or copy(*args)
    )
    return submissions


@devmem.kernel
def churn(x: kl.Buffer):
    """Each position takes about `ROUNDS` operations."""
    total = kl.variable(x[kl.position()])
    for _ in kl.loop(ROUNDS):
        total.set(kl.fma(total, 0.5, 1.0))
    x[kl.position()] += total


@pytest.fixture
def gpu():
    with first_device("vulkan").reopen(emulated=False, submission_seconds=0.1) as device:
        yield device


@pytest.mark.parametrize("shape", [(12_800,), (3, 5000), (2, 70, 91)])
def test_a_long_launch_is_cut_into_even_submissions(gpu, monkeypatch, shape):
    give_speed(monkeypatch, 2e7)  # 0.1 s is 1,000 positions, with the margin of 2
    x, submissions = gpu.tensor(np.zeros(shape, np.float32)), watch(gpu, monkeypatch)
    churn(x, grid=shape)
    assert np.array_equal(x.numpy(), np.full(shape, 2))  # each position ran once
    invocations = [128 * sum(groups) for groups in submissions if groups]
    assert max(invocations) <= 1024
    assert len(invocations) <= 1.3 * x.size / 1000


def test_a_programs_short_launches_are_shared_out_on_every_run(gpu, monkeypatch):
    def chain(x):
        x = x + 0.0
        for _ in range(30):
            churn(x, grid=x.shape)
        return x

    give_speed(monkeypatch, 2e7)
    x = gpu.tensor(np.zeros(256, np.float32))
    program, submissions = devmem.compile(chain, x), watch(gpu, monkeypatch)
    for _ in range(4):  # launched, recorded, then replayed
        submissions[:] = [[]]
        assert np.array_equal(program(x).numpy(), np.full(256, 60))
        assert [len(groups) for groups in submissions if groups] == [4] + [3] * 9
    submissions[:] = [[]]
    program.profile(repeats=1)
    assert max(map(len, submissions)) == 4


def test_eager_calls_that_are_long_together_are_not_gathered(gpu, monkeypatch):
    give_speed(monkeypatch, 1e9)  # each call is 0.04 s
    x, submissions = gpu.tensor(np.zeros(20_000, np.float32)), watch(gpu, monkeypatch)
    for _ in range(10):
        churn(x, grid=x.shape)
    assert [len(groups) for groups in submissions if groups] == [1] * 10


def test_a_fast_device_gets_no_cut_and_no_signal(gpu, monkeypatch):
    give_speed(monkeypatch, 1e13)
    x, submissions = gpu.tensor(np.zeros(20_000, np.float32)), watch(gpu, monkeypatch)
    for _ in range(10):
        churn(x, grid=x.shape)
    assert submissions == [[157] * 10]


def test_short_work_needs_no_timing(gpu, monkeypatch):
    monkeypatch.setattr("devmem.launch.steps.speed_of", None)
    assert (gpu.tensor(NUMBERS) + 1).numpy()[5] == 6


def network(x):
    y = ops.relu(ops.conv2d(x, FILTERS, pads=1))
    return ops.softmax(y, axis=1), ops.cast(y * 9, "uint8"), ops.sum(y, axis=(2, 3))


def test_results_are_the_same_to_the_bit(device, monkeypatch):
    def results(instance):
        program = devmem.compile(network, IMAGE, device=instance)
        runs = network(instance.tensor(IMAGE)), *(program(IMAGE) for _ in range(3))
        return [x.numpy().tobytes() for run in runs for x in run]

    with device.reopen(submission_seconds=None) as whole:
        expected = results(whole)
    give_speed(monkeypatch, 1e9)
    with device.reopen(submission_seconds=1e-4) as cut:
        assert results(cut) == expected
        (launches,) = steps_of([devmem.compile(network, IMAGE, device=cut).schedule().launches])
        assert sum(len(step.parts) - 1 for step in launches) > 10


def test_submissions_need_no_barrier_between_them(monkeypatch):
    give_speed(monkeypatch, 1e9)
    with simulated_device().reopen(submission_seconds=1e-4) as device:
        eager = [x.numpy() for x in network(devmem.device("cpu").reopen().tensor(IMAGE))]
        for result, expected in zip(network(device.tensor(IMAGE)), eager, strict=True):
            assert np.array_equal(result.numpy(), expected)


def test_a_long_copy_is_cut(gpu, monkeypatch):
    with gpu.reopen(submission_seconds=1e-3) as device:
        data = random_bytes(2_500_003)
        source, target = device.allocate(data.size), device.allocate(data.size + 1)
        source.write(data)
        submissions = watch(device, monkeypatch)
        target.subregion(1, data.size).copy_from(source)
        assert np.array_equal(target.read()[1:], data)
        assert submissions == [[1_000_000], [1_000_000], [500_003], []]


@pytest.mark.parametrize("backend", ["vulkan", "gles", "opencl"])
def test_drivers_gather_only_a_few_calls(backend, monkeypatch):
    found, flushes = first_device(backend), []
    if backend == "vulkan":
        VulkanCalls(monkeypatch).stand_ins["vkQueueSubmit"] = lambda submit, *args: (
            flushes.append(1) or submit(*args)
        )
    else:
        name = "OpenGL.GLES3.glFlush" if backend == "gles" else "pyopencl.CommandQueue.flush"
        monkeypatch.setattr(name, lambda *_: flushes.append(1))
    with found.reopen(submission_seconds=0.1) as device:
        x, held = device.tensor(NUMBERS), []
        for _ in range(4 * MOST_GATHERED + 1):
            increment(x, x, grid=x.size)
            driver = device.connection.driver  # other calls must not hold back a flush
            held.append(driver.allocate(64, 64))
        assert len(flushes) >= 4


def test_a_device_is_timed_once_and_its_statistics_are_left_alone(device, monkeypatch, tmp_path):
    monkeypatch.setenv("DEVMEM_CACHE", str(tmp_path))
    monkeypatch.setattr(speed, "_SECONDS", 1e-9)
    with device.reopen() as first:
        rates = speed.speed_of(first)
        assert first.stats().peak_reserved == 0
    assert all(1e3 < rate < 1e16 for rate in rates)
    with device.reopen() as second:
        assert speed.speed_of(second) == rates
        assert not second.connection.opened


@pytest.mark.parametrize("rate", [1e2, 1e5, 1e9])
def test_timing_finds_the_rate_with_short_launches(rate):
    taken = []

    def seconds(positions):
        taken.append(1e-4 + positions / rate)
        return taken[-1]

    assert speed._best_rate(seconds, 1 << 24) == pytest.approx(rate, rel=0.05)
    assert max(taken) < 0.04
    assert sum(taken) < 0.1


def test_a_symbolic_launch_is_cut_where_it_would_take_too_long(gpu, monkeypatch):
    give_speed(monkeypatch, 2e7)
    program = devmem.compile(lambda x: churn(x, grid=x.shape), devmem.Spec(10), device=gpu)
    submissions = watch(gpu, monkeypatch)
    for length in (10, 20, 900, 12_800, 30):
        x = gpu.tensor(np.zeros(length, np.float32))
        submissions[:] = [[]]
        program(x)
        assert np.allclose(x.numpy(), 2)
        assert len(submissions) >= length / 1100
