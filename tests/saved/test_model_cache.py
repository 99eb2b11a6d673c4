"""A second `onnx.load` comes from the cache, which is bounded and never stale."""

import gc
import os
import pickle
import shutil

import numpy as np
import onnx
import psutil
import pytest
from probes import run_script
from saved_support import RNG, TABLE, WEIGHTS, check, expected, ids_of, model

import devmem
from devmem import errors
from devmem.onnx import cache, cached_files
from devmem.onnx.cached import CachedModel

LARGE = RNG.standard_normal((50, 600), np.float32), RNG.standard_normal((600, 600), np.float32) / 25


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Kernels still come from the usual cache."""
    (folder := tmp_path / "programs").mkdir()
    monkeypatch.setattr(cache, "private_folder", lambda _: folder)
    return folder


@pytest.fixture
def path(tmp_path):
    onnx.save(model(), path := tmp_path / "model.onnx")
    return path


def load(path, *, cached, device="cpu", **options):
    program = devmem.onnx.load(path, device, **options)
    assert isinstance(program, CachedModel) == cached
    return program


def second(path, *arrays, **options):
    check(load(path, cached=False, **options), 5, *arrays)
    return load(path, cached=True, **options)


def test_a_second_load_imports_no_compiler(path, tmp_path):
    script = f"""
        import numpy as np, devmem
        program = devmem.onnx.load({str(path)!r}, "cpu", shapes={{"ids": (range(1, 9),)}})
        session = devmem.onnx.InferenceSession({str(path)!r}, device="cpu")
        ids = np.arange(5)
        print(program.memory.total_bytes, program(ids).numpy().sum(), session.get_inputs())
        print(session.run(None, {{"ids": ids}})[0].sum())
        print(sorted({{"onnx", "llvmlite", "devmem.compiler", "devmem.ops"}} & sys.modules.keys()))
    """
    runs = [run_script(script, DEVMEM_CACHE=str(tmp_path / "own")).splitlines() for _ in range(2)]
    assert runs[0][:2] == runs[1][:2] and "'onnx'" in runs[0][2] and runs[1][2] == "[]"
    assert float(runs[1][1]) == pytest.approx(expected(np.arange(5)).sum(), 1e-5)


def test_it_serves_every_backend_and_allocates_nothing_before_a_call(device, tmp_path):
    onnx.save(model(*LARGE), path := tmp_path / "model.onnx")
    with device.reopen() as own:
        check(load(path, cached=False, device=own), 5, *LARGE)
    with device.reopen() as own:
        program = load(path, cached=True, device=own)
        assert program.memory.constant_bytes > LARGE[1].nbytes and not own.stats().peak
        check(program, 5, *LARGE)


def test_a_cached_model_does_all_that_another_does(path):
    program, ids = second(path), ids_of(5)
    assert isinstance(program, devmem.Program) and isinstance(program, devmem.onnx.ModelProgram)
    assert (program.outputs, program.declared["ids"]) == (["y"], (np.int64, ("N",)))
    for use in (
        lambda x: x.memory_map().buffers,
        lambda x: x.schedule().launches,
        lambda x: x.profile(ids, repeats=1).launches,
        lambda x: x.trace(devmem.Spec(3, "int64")).nodes,
    ):
        assert use(load(path, cached=True))
    check(pickle.loads(pickle.dumps(load(path, cached=True))), 5)
    inner = load(path, cached=True)
    outer = devmem.compile(lambda x: inner(x) + 0.0, ids, device="cpu")
    check(outer, 5)
    check(pickle.loads(pickle.dumps(outer)), 5)
    with pytest.raises(errors.DtypeError, match="must be int64"):
        program(np.float32([1]))


def test_other_shapes_compile_without_the_file_and_join_the_entry(cpu, tmp_path):
    onnx.save(model(*LARGE), path := tmp_path / "model.onnx")
    with cpu.reopen() as device:
        check(load(path, cached=False, device=device), 20, *LARGE)
    with cpu.reopen() as device:
        program = load(path, cached=True, device=device)
        shutil.copy(path, tmp_path / "copy.onnx")
        path.write_bytes(b"something else")
        for length in (20, 30, 40):
            check(program, length, *LARGE)
        assert device.stats().in_use < 1.5 * program.memory.constant_bytes
        third = load(tmp_path / "copy.onnx", cached=True, device=device)
        third.compiler = None  # it is not needed
        check(third, 35, *LARGE)


def test_a_file_that_keeps_its_size_and_times_is_not_stale(path):
    second(path)
    status = path.stat()
    with path.open("r+b") as file:
        file.write(model(weights=-WEIGHTS).SerializeToString())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    check(second(path, TABLE, -WEIGHTS), 5, TABLE, -WEIGHTS)


def test_external_data_counts_too(tmp_path):
    for name, sign in (("a", 1), ("b", -1)):
        (tmp_path / name).mkdir()
        path, proto = tmp_path / name / "model.onnx", model(weights=sign * WEIGHTS)
        onnx.save(proto, path, save_as_external_data=True, location="data")
        check(second(path, TABLE, sign * WEIGHTS), 5, TABLE, sign * WEIGHTS)
    shutil.copy(tmp_path / "a" / "data", tmp_path / "b")
    check(load(path, cached=True), 5)
    (tmp_path / "b" / "data").unlink()
    with pytest.raises(errors.InvalidModel, match="no file"):
        devmem.onnx.load(path, "cpu")


def test_a_file_that_changes_while_it_is_read_is_not_stored(path, folder, monkeypatch):
    from devmem.onnx import compiling

    def replaced_first(*arguments, read=compiling.read):
        onnx.save(model(weights=-WEIGHTS), new := path.with_name("new"))
        new.replace(path)
        return read(*arguments)

    monkeypatch.setattr(compiling, "read", replaced_first)
    check(load(path, cached=False), 5, TABLE, -WEIGHTS)
    assert not any(folder.iterdir())


def test_each_setting_has_its_own_entry(path, cpu, monkeypatch):
    second(path)
    check(load(path.read_bytes(), cached=True), 6)
    for options in (
        {"shapes": {"ids": (5,)}},
        {"memory_limit": 1 << 20},
        {"precision": "float16"},
        {"constants": {"weights": -WEIGHTS}},
        {"device": cpu.reopen(units=7)},
        {"device": cpu.reopen(guarded=True)},
        {"manager": devmem.MemoryManager(cpu)},
    ):
        load(path, cached=False, **options)
    monkeypatch.setattr(cache, "_state_of", lambda *_, **__: "another release")
    load(path, cached=False)


def test_an_edited_package_has_another_state(tmp_path, monkeypatch):
    (tmp_path / "edited" / "inner").mkdir(parents=True)
    (tmp_path / "edited" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    states = set()
    for text in ("a = 1", "a = 22"):
        (tmp_path / "edited" / "inner" / "module.py").write_text(text)
        states.add(cache._state_of.__wrapped__("edited", whole=True))
    assert len(states) == 2


def damage(file, cut=False):
    content, at = bytearray(file.read_bytes()), min(5000, file.stat().st_size - 1)
    content[at] ^= 4
    file.unlink()
    file.write_bytes(content[:at] if cut else content)


def test_a_program_whose_copy_is_damaged_never_takes_another_model(path, folder):
    second(path)
    damage(*folder.glob("*.model"))
    program = load(path, cached=True)
    onnx.save(model(weights=-WEIGHTS), path)
    for _ in range(2):
        with pytest.raises(errors.InvalidState, match="Load the model again"):
            program.compiler()
    check(program, 5)


def test_a_model_of_many_files_keeps_few_open(tmp_path):
    proto, path = model(), tmp_path / "model.onnx"
    unused = (onnx.numpy_helper.from_array(WEIGHTS + k, f"unused{k}") for k in range(100))
    proto.graph.initializer.extend(unused)
    onnx.save(proto, path, save_as_external_data=True, all_tensors_to_one_file=False)
    before = len(psutil.Process().open_files())
    check(program := second(path), 6)
    assert len(psutil.Process().open_files()) < before + 20 and program.compiler()


@pytest.mark.parametrize("suffix", ["devmem", "model", "json"])
@pytest.mark.parametrize("cut", [False, True])
def test_a_damaged_entry_is_replaced(path, folder, suffix, cut):
    onnx.save(model(), path, save_as_external_data=True, location="data")
    second(path)
    files = [*folder.glob(f"*.{suffix}")]
    assert files
    for file in files:
        damage(file, cut)
    program = devmem.onnx.load(path, "cpu")
    for length in (5, 6):
        check(program, length)
    check(load(path, cached=True), 7)


def test_packed_weights_are_checked_and_go_unless_an_entry_needs_them(tmp_path, folder):
    onnx.save(model(*LARGE), path := tmp_path / "model.onnx")
    for _ in range(2):
        program = second(path, *LARGE)
        check(program, 6, *LARGE)  # which packs them again, and finds them equal
        del program
        gc.collect()
        (file,) = folder.glob("*.weights")
        content = file.read_bytes()
        file.unlink()
        file.write_bytes(content[:-5000] + bytes([content[-5000] ^ 1]) + content[-4999:])
        load(path, cached=False)
        file.unlink()


def test_it_stays_within_its_size_and_drops_what_was_used_longest_ago(
    tmp_path, folder, monkeypatch
):
    monkeypatch.setattr(cache, "MAX_BYTES", 400_000)
    monkeypatch.setattr(cache, "_LEAST_BYTES", 0)
    paths = [tmp_path / f"{k}.onnx" for k in range(14)]
    for k, path in enumerate(paths):
        onnx.save(model(weights=WEIGHTS + k), path)
        second(path, TABLE, WEIGHTS + k)
        load(paths[0], cached=True)
        assert sum(file.stat().st_size for file in folder.iterdir()) <= 400_000
    load(paths[1], cached=False)
    onnx.save(model(*LARGE), paths[1])
    for _ in range(2):
        check(load(paths[1], cached=False), 5, *LARGE)
    load(paths[0], cached=True)


def test_a_cache_that_cannot_be_written_costs_nothing_else(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(cache, "replacing", refuse)
    monkeypatch.setattr(cached_files, "replacing", refuse)
    for module in ("runtime.packing", "onnx.files"):
        monkeypatch.setattr(f"devmem.{module}.unnamed_file", refuse)
    onnx.save(model(*LARGE), path := tmp_path / "model.onnx")
    for _ in range(2):
        check(load(path, cached=False), 5, *LARGE)
