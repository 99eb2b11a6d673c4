"""However a function reaches a value, its program keeps that value or raises."""

import functools
import importlib
import itertools
import pickle
import sys
import textwrap

import numpy as np
import pytest

import devmem
from devmem import errors
from devmem.compiler import snapshot

ONES = np.ones(9, np.float32)
PRELUDE = """
import abc, collections, dataclasses, enum, functools, threading, types, typing
import numpy as np
import settings
"""
# In each, `f` doubles its input, until `change` runs. Only longer inputs meet some of the changes.
SOURCES = {
    "global": "w = 2\nf = lambda x: x * w\ndef change(): global w; w = 3",
    "deleted": "w = 2\nf = lambda x: x * w\ndef change(): global w; del w",
    "tail": "w = np.full(9, 2, 'f4')\nf = lambda x: x * w[: len(x)]\ndef change(): w[5:] = 0",
    "number of an array": "w = np.array([2.0])\nf = lambda x: x * float(w[0])\n"
    "def change(): w[0] = 3",
    "broadcast": "a = np.full(1, 2, 'f4')\nw = np.broadcast_to(a, (10**6, 10**6))\n"
    "f = lambda x: x * w[0, : len(x)]\ndef change(): a[0] = 3",
    "containers": "w = {'a': [collections.deque([2])]}\nf = lambda x: x * w['a'][0][0]\n"
    "def change(): w['a'][0].appendleft(3)",
    "longer list": "w = [2]\nf = lambda x: x * sum(w)\ndef change(): w.append(1)",
    "default": "def f(x, w=[1], *, v=[2]): return x * w[0] * v[0]\n"
    "def change(): f.__defaults__[0][0] = f.__kwdefaults__['v'][0] = 3",
    "helper": "def g(): return 2\nf = lambda x: x * g()\ndef change(): global g; g = lambda: 3",
    "recursion": "w = 1\ndef g(n): return w if n == 0 else w + g(n - 1)\nf = lambda x: x * g(1)\n"
    "def change(): global w; w = 3",
    "partial": "w = [2]\nf = functools.partial(lambda x, w: x * w[0], w=w)\ndef change(): w[0] = 3",
    "bound builtin": "w = {0: 2}\nget = w.get\nf = lambda x: x * get(0)\ndef change(): w[0] = 3",
    "namespace": "w = types.SimpleNamespace(k=2)\nf = lambda x: x * w.k\ndef change(): w.k = 3",
    "module": "f = lambda x: x * settings.gain\ndef change(): settings.gain = 3",
    "cached": "w = 2\n@functools.cache\ndef g(n): return w\nf = lambda x: x * g(len(x))\n"
    "def change(): global w; w = 3",
    "scratch": "w, a = 2, np.zeros(9, 'f4')\ndef f(x):\n a[:] = w\n return x * a[: len(x)]\n"
    "def change(): global w; w = 3",
    "named tuple": "class T(typing.NamedTuple): k: list\nw = T([2])\nf = lambda x: x * w.k[0]\n"
    "def change(): w.k[0] = 3",
    "enumeration": "class E(enum.Enum): a = 2\nw = E.a\nf = lambda x: x * w.value * (w is E.a)\n"
    "def change(): global w; w = None",
    "reflection": "w = types.SimpleNamespace(k1=2)\nf = lambda x: x * getattr(w, f'k{x.ndim}')\n"
    "def change(): w.k1 = 3",
    "attribute": """
        class Net:
            def __init__(self): self.w, self.me = 2, self
            def __call__(self, x): return x * self.me.w
        f = Net()
        def change(): f.w = 3
    """,
    "new attribute": """
        class Net:
            w = 2
            def forward(self, x): return x * self.w
        f = Net().forward
        def change(): f.__self__.w = 3
    """,
    "slots": """
        @dataclasses.dataclass(slots=True, frozen=True)
        class Config: w: list
        config = Config([2])
        f = lambda x: x * config.w[0]
        def change(): config.w[0] = 3
    """,
    "inheritance": """
        w = 1
        class Base(abc.ABC):
            gain = 1
            @property
            def factor(self): return w * self.gain
        class Net(Base):
            @staticmethod
            def one(): return w
            def __call__(self, x): return x * (super().factor + Net.one()) * isinstance(self, Base)
        f = Net()
        def change(): global w; w = Base.gain = 3
    """,
    "beside a lock": "w, lock = [2], threading.Lock()\ndef f(x):\n with lock: return x * w[0]\n"
    "def change(): w.append(3)",
}


@pytest.fixture(autouse=True)
def default_device(monkeypatch):
    monkeypatch.setenv("DEVMEM_DEVICE", "cpu")


@pytest.fixture
def module_of(tmp_path, monkeypatch):
    def load(source):
        (tmp_path / "settings.py").write_text("gain = 2")
        (tmp_path / "network.py").write_text(PRELUDE + textwrap.dedent(source))
        return importlib.import_module("network")

    monkeypatch.syspath_prepend(tmp_path)
    yield load
    del sys.modules["network"], sys.modules["settings"]


def doubles(program):
    return all(program(ONES[:n]).numpy().tolist() == [2] * n for n in (4, 9, 7))


@pytest.mark.parametrize("kind", SOURCES)
def test_a_change_reaches_neither_the_program_nor_its_pickles(module_of, kind):
    module = module_of(SOURCES[kind])
    program = devmem.compile(module.f, ONES[:4])
    before = pickle.dumps(program) if kind != "broadcast" else None
    module.change()
    assert doubles(program)
    assert doubles(devmem.compile(lambda x: program(x), ONES[:2]))
    if before:
        assert doubles(pickle.loads(before))
    if before and kind != "beside a lock":
        assert doubles(pickle.loads(pickle.dumps(program)))


def test_the_callers_values_stay_changed(module_of):
    module = module_of(SOURCES["inheritance"])
    program = devmem.compile(module.f, ONES[:4])
    module.change()
    assert doubles(program)
    assert devmem.compile(module.f, ONES[:1])(ONES[:1]).numpy() == 3 * 3 + 3


def test_a_memory_map_is_read_once(tmp_path):
    (2 * ONES).tofile(path := tmp_path / "weights")
    weights = np.memmap(path, np.float32, "r")
    whole = devmem.compile(lambda x: x * weights, ONES)
    parts = devmem.compile(lambda x: x * weights[: len(x)], ONES[:4])
    np.memmap(path, np.float32, "r+")[:] = 0
    assert weights.sum() == 0 and doubles(parts) and whole(ONES).numpy().tolist() == [2] * 9


def test_an_array_that_is_read_only_for_now(cpu):
    weights = 2 * ONES
    weights.flags.writeable = False
    program = devmem.compile(lambda x: x * weights, ONES)
    weights.flags.writeable = True
    weights[:] = 0
    assert program(ONES).numpy().tolist() == [2] * 9


@pytest.mark.parametrize("source", ["random", "counter", "file"])
def test_what_cannot_be_kept_raises(tmp_path, source):
    (path := tmp_path / "gain").write_text("2")
    read = {
        "random": np.random.default_rng(0).random,
        "counter": functools.partial(next, itertools.count()),
        "file": lambda: float(path.read_text()),
    }[source]
    program = devmem.compile(lambda x: x * read(), ONES)
    first = program(ONES).numpy()
    path.write_text("3")
    for use in (lambda: program(ONES[:4]), lambda: pickle.loads(pickle.dumps(program))):
        with pytest.raises(errors.InvalidState, match="no longer computes"):
            use()
    assert np.array_equal(program(ONES).numpy(), first)


def test_large_arrays_are_watched_and_unnamed_ones_left_alone(monkeypatch):
    class Trainer:
        def forward(self, x):
            return x * float(self.data[len(x)])

    monkeypatch.setattr(snapshot, "_MOST_COPIED_BYTES", 100)
    trainer = Trainer()
    trainer.data, trainer.frames = np.full(1000, 2.0), np.zeros(1000)
    program = devmem.compile(trainer.forward, ONES[:4])
    trainer.frames += 1
    assert doubles(program)
    trainer.data[3] = 0
    with pytest.raises(errors.InvalidState, match=r"array of shape \(1000,\) that has changed"):
        program(ONES[:3])


def test_a_library_in_a_folder_of_any_name_is_not_searched(tmp_path, monkeypatch):
    """As `pip install --target` leaves it, beside a module of the user's."""
    (tmp_path / "vendored").mkdir()
    (tmp_path / "Vendored-1.dist-info").mkdir()
    (tmp_path / "Vendored-1.dist-info/RECORD").write_text("vendored/__init__.py,,\n")
    for file in ("vendored/__init__.py", "beside.py"):
        (tmp_path / file).write_text("count = 0")
    monkeypatch.syspath_prepend(tmp_path)
    vendored, beside = map(importlib.import_module, ("vendored", "beside"))
    taken = snapshot.Snapshot(lambda: vendored.count + beside.count)
    vendored.count += 1
    assert not taken.changed()
    beside.count += 1
    assert taken.changed()
