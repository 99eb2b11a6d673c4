"""A real device behind a driver that fails on request, and that checks what the core sends it."""

from collections import Counter

from devmem import Device, errors


class WatchedDriver:
    def __init__(self, driver, limits):
        self._driver = driver
        self._limits = limits
        self.blocks = {}
        self.failures = Counter()
        """For each hook, how many of its next calls fail."""
        self.on_allocate = lambda: None

    def __getattr__(self, name):
        hook = getattr(self._driver, name)

        def call(*args):
            self._fail_if_asked(name, errors.DriverError)
            if name in ("launch", "record"):
                for dispatch in args[-1]:
                    for block, offset, size in dispatch.bindings:
                        assert offset % self._limits.binding_alignment == 0
                        assert offset + size <= self.blocks[id(block)][1]
            for position in {"write": [1], "read": [1], "copy": [1, 3]}.get(name, []):
                assert id(args[position]) in self.blocks
            return hook(*args)

        return call

    def allocate(self, nbytes, alignment):
        self.on_allocate()
        self._fail_if_asked("allocate", errors.OutOfDeviceMemory)
        block = self._driver.allocate(nbytes, alignment)
        self.blocks[id(block)] = block, nbytes
        return block

    def host_view(self, block):
        self._fail_if_asked("host_view", errors.OutOfDeviceMemory)
        return self._driver.host_view(block)

    def free(self, block):
        del self.blocks[id(block)]
        self._driver.free(block)

    def _fail_if_asked(self, hook, kind):
        if self.failures[hook] > 0:
            self.failures[hook] -= 1
            raise kind(f"Injected failure of {hook}.")


def watched(device, **changes):
    """An independent instance of the device, and its driver."""
    adapter = device.reopen(**changes).adapter
    driver = WatchedDriver(device.plugin.open(adapter), adapter.limits)

    class Plugin:
        fork_safe = device.plugin.fork_safe

        def open(self, _):
            return driver

    return Device(device.backend, 0, Plugin(), adapter), driver
