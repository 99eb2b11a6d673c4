"""The kernel cache only ever costs a rebuild."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from probes import NUMBERS, plus_two, run_script, with_handle

from devmem.hal import cache

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and limits")
RUN = """
    import devmem
    from probes import NUMBERS, plus_two
    print((plus_two(devmem.device("cpu").tensor(NUMBERS)).numpy() == NUMBERS + 2).all())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVMEM_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def built(*sources, toolchain="one"):
    """Those of the sources that had to be built."""
    missing = []

    def build(new):
        missing.extend(new)
        return [source.encode() * 100 for source in new]

    assert cache.cached_builds(toolchain, sources, build) == [s.encode() * 100 for s in sources]
    return missing


def check_a_run(cpu):
    with cpu.reopen() as device:
        assert np.array_equal(plus_two(device.tensor(NUMBERS)).numpy(), NUMBERS + 2)
        assert np.array_equal((-device.tensor(NUMBERS)).numpy(), -NUMBERS)


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[: len(own) // 2],
        lambda own, other: own[:-99] + bytes([own[-99] ^ 1]) + own[-98:],
        lambda own, other: other,
    ],
    ids=["empty", "cut", "flipped", "swapped"],
)
def test_a_damaged_entry_is_replaced(cpu, folder, damage):
    check_a_run(cpu)
    paths = entries(folder)
    contents = [path.read_bytes() for path in paths]
    assert len(paths) >= 2
    for k, path in enumerate(paths):
        path.write_bytes(damage(contents[k], contents[k - 1]))
    check_a_run(cpu)
    assert [path.read_bytes() for path in paths] == contents


def test_another_processors_entries_are_not_used(cpu, folder, monkeypatch):
    check_a_run(cpu)
    own = entries(folder)
    check_a_run(with_handle(cpu, replace(cpu.adapter.handle, name="generic")))
    assert len(entries(folder)) == 2 * len(own)
    monkeypatch.setattr("devmem_cpu.images.toolchain", lambda: "another")
    check_a_run(cpu)
    assert len(entries(folder)) == 3 * len(own)


def test_a_folder_that_cannot_be_made(cpu, folder):
    folder.write_text("a file")
    check_a_run(cpu)
    assert folder.read_text() == "a file"


@posix
def test_a_read_only_folder_is_still_read(folder, monkeypatch):
    def refuse(*_, **__):  # permissions would not stop root
        raise PermissionError

    built("a")
    monkeypatch.setattr(cache, "replacing", refuse)
    assert built("a", "b") == built("a", "b") == ["b"]


@posix
def test_a_full_disk_keeps_no_drafts(folder):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (32, 32))"
    assert run_script(f"    {limit}{RUN}", PYTHONDONTWRITEBYTECODE="1") == "True\n"
    assert not entries(folder)


def test_processes_fill_it_at_once(cpu, folder):
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run_script, [RUN] * 3)) == ["True\n"] * 3
    before = {path: path.stat().st_ino for path in entries(folder)}
    check_a_run(cpu)
    assert before and {path: path.stat().st_ino for path in before} == before
    assert {len(path.name) for path in before} == {64}


def test_it_never_exceeds_its_size(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 64_000)
    for first in range(0, 400, 20):
        built(*map(str, range(first, first + 20)))
        assert sum(path.stat().st_size for path in entries(folder)) <= 64_000
    assert not built("399")
    assert built("too large to keep") == built("too large to keep") != []


@posix
def test_it_is_private_or_unused(folder):
    built("a")
    assert not any(stat.S_IMODE(x.stat().st_mode) & 0o077 for x in (folder, *folder.rglob("*")))
    folder.chmod(0o777)
    assert built("a", "b") == ["a", "b"]
    assert len(entries(folder)) == 1
