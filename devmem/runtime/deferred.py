"""An executable that is loaded for the first shapes that match it, and takes no memory before."""

from __future__ import annotations

from collections.abc import Sequence

from devmem.hal.locks import Lock
from devmem.runtime.arithmetic import Evaluator
from devmem.runtime.constants import Store
from devmem.runtime.executable import Executable
from devmem.runtime.instance import Instance
from devmem.runtime.loaded import LoadedExecutable
from devmem.runtime.matching import Pattern
from devmem.runtime.pools import Managers


class Loader:
    """Where one program's executables put their temporaries and constants."""

    def __init__(self, managers: Managers, store: Store) -> None:
        self.managers, self.store = managers, store
        self.device = managers.transitions.device
        self.lock = Lock(before=self.device.connection.building)


class DeferredExecutable:
    def __init__(self, executable: Executable, loader: Loader) -> None:
        self.executables = [executable]
        self.pattern = Pattern(executable.signatures)
        self._loader = loader
        self._loaded: LoadedExecutable | None = None

    def instance(self, symbols: Sequence[int]) -> Instance | None:
        """Sizes that exceed a `total_limit` are left to others, which may run in bands."""
        found, streamer = self.instance_of_any_total(symbols), self._loader.managers.streamer
        return None if found and streamer and not streamer.fits(found) else found

    def instance_of_any_total(self, symbols: Sequence[int]) -> Instance | None:
        if self._loaded is None and self.refusal(symbols):
            return None
        return (self._loaded or self._loader.lock.call(self._load)).instance(symbols)

    def refusal(self, symbols: Sequence[int]) -> str:
        """Empty if it serves these sizes."""
        return Evaluator(self.executables[0].arithmetic).refusal(symbols)

    def _load(self) -> LoadedExecutable:
        if self._loaded is None:
            x = self._loader
            self._loaded = LoadedExecutable(x.device, self.executables[0], x.store, x.managers)
        return self._loaded
