"""Any sequence of operations, with failing drivers, loses no byte and ends at zero usage."""

from contextlib import contextmanager

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from memory.watching import watched

import devmem
import devmem_shaders as kl
from devmem import errors

SIZES = st.sampled_from([0, 1, 63, 1000, 70_001, 200_000, 600_000, 900_001])
NUMBERS = st.integers(0, 1 << 30)
QUEUES = st.integers(0, 1)


@devmem.kernel
def invert(x: kl.Buffer):
    x[kl.index()] = ~x[kl.index()]


class Memory(RuleBasedStateMachine):
    def __init__(self, device, driver, seen):
        super().__init__()
        self.device, self.driver, self.seen = device, driver, seen
        self.live = []
        """Each region, the array that models it, and the regions that it is part of."""

    @contextmanager
    def attempt(self, queue=0):
        """The model changes last in the block, so a failure must have changed nothing."""
        try:
            with self.device.queue(queue):
                yield
        except (errors.OutOfDeviceMemory, errors.DriverError) as error:
            self.seen.add(type(error))

    def pick(self, number):
        return self.live[number % len(self.live)]

    @initialize(limit=st.sampled_from([None, 2 << 20]))
    def start(self, limit):
        self.device.memory_limit = limit

    @rule(sizes=st.lists(SIZES, min_size=1, max_size=4), alignment=st.sampled_from([1, 1, 1, 4096]))
    def allocate(self, sizes, alignment):
        for size in sizes:
            with self.attempt():
                region = self.device.allocate(size, alignment)
                model = np.random.default_rng(len(self.live)).integers(0, 256, size, np.uint8)
                region.write(model)
                self.live.append((region, model, []))

    @precondition(lambda self: self.live)
    @rule(numbers=st.lists(NUMBERS, min_size=1, max_size=3), explicitly=st.booleans())
    def free(self, numbers, explicitly):
        for number in numbers[: len(self.live)]:
            if not self.live:
                return
            region, model, _ = self.live.pop(number % len(self.live))
            assert np.array_equal(region.read(), model)
            if explicitly:
                region.free()
                self.live = [entry for entry in self.live if region not in entry[2]]

    @precondition(lambda self: self.live)
    @rule(number=NUMBERS, first=NUMBERS, second=NUMBERS)
    def subregion(self, number, first, second):
        region, model, parents = self.pick(number)
        start, stop = sorted(at % (model.size + 1) for at in (first, second))
        part = region.subregion(start, stop - start)
        self.live.append((part, model[start:stop], [*parents, region]))

    @precondition(lambda self: self.live)
    @rule(number=NUMBERS, queue=QUEUES)
    def write(self, number, queue):
        region, model, _ = self.pick(number)
        data = np.random.default_rng(number).integers(0, 256, model.size, np.uint8)
        with self.attempt(queue):
            region.write(data)
            model[:] = data

    @precondition(lambda self: self.live)
    @rule(first=NUMBERS, second=NUMBERS, queue=QUEUES)
    def copy(self, first, second, queue):
        pair = sorted((self.pick(first), self.pick(second)), key=lambda entry: entry[1].size)
        (source, data, _), (target, model, _) = pair
        with self.attempt(queue):
            target.copy_from(source)
            model[: data.size] = data.copy()

    @precondition(lambda self: self.live)
    @rule(number=NUMBERS, queue=QUEUES)
    def launch(self, number, queue):
        region, model, _ = self.pick(number)
        with self.attempt(queue):
            invert(region.view(model.size, "uint8"), grid=model.size)
            model[:] = ~model

    @rule()
    def trim(self):
        self.device.trim()

    @rule(hook=st.sampled_from(["allocate", "host_view", "write", "copy", "launch"]), n=QUEUES)
    def fail(self, hook, n):
        self.driver.failures[hook] = n + 1

    @invariant()
    def the_books_balance(self):
        stats = self.device.stats()
        roots = {(parents or [region])[0] for region, _, parents in self.live}
        assert stats.requested == sum(region.nbytes for region in roots)
        assert stats.reserved == sum(nbytes for _, nbytes in self.driver.blocks.values())
        assert stats.requested <= stats.in_use <= stats.reserved <= stats.limit

    def teardown(self):
        self.driver.failures.clear()
        intact = [np.array_equal(region.read(), model) for region, model, _ in self.live]
        self.live.clear()
        self.device.trim()
        self.device.reset_peaks()
        assert all(intact)
        assert (self.device.stats().in_use, self.driver.blocks) == (0, {})


def test_no_byte_is_lost_and_usage_ends_at_zero(device):
    own, driver = watched(device)
    seen = set()
    options = settings(
        max_examples=15,
        stateful_step_count=40,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # the device is shared, so a failure would not repeat
        suppress_health_check=list(HealthCheck),
    )
    with own:
        run_state_machine_as_test(lambda: Memory(own, driver, seen), settings=options)
    assert seen == {errors.OutOfDeviceMemory, errors.DriverError}
