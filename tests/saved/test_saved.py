"""`program.save` and `devmem.load`."""

import json
import os
import pickle
import sys
import zipfile
from collections import namedtuple
from dataclasses import replace
from pathlib import Path

import format_samples
import numpy as np
import pytest
from probes import NUMBERS, first_device, increment, run_script
from saved_support import WEIGHTS, check, expected, ids_of, network

import devmem
from devmem import errors, ops
from devmem.runtime.saved import archive, records

IDS = devmem.Spec((range(1, 41),), "int64")
COMPILERS = "llvmlite", "onnx", "devmem.compiler", "devmem.ops", "devmem_shaders.language"
linux = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux about the process")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "network.devmem"


@pytest.fixture
def saved(cpu, path):
    devmem.compile(network, IDS, device=cpu).save(path)
    return path


def built_for(cpu, name):
    return devmem.Device("cpu", 0, cpu.plugin, cpu.plugin.adapter_for(name))


def rewritten(path, change):
    """The same file, with a manifest that `change` has edited."""
    with zipfile.ZipFile(path) as file:
        manifest = json.loads(file.read("manifest.json"))
    change(manifest)
    with zipfile.ZipFile(path, "a") as file, pytest.warns(UserWarning, match="Duplicate"):
        file.writestr("manifest.json", json.dumps(manifest))


def test_it_runs_in_a_process_that_has_no_compiler(device, path, tmp_path):
    devmem.compile(network, IDS, device=device).save(path)
    script = f"""
        sys.modules.update(dict.fromkeys({COMPILERS}))  # importing them fails
        import numpy as np, devmem
        program = devmem.load({str(path)!r})
        results = [program(ids=np.arange(n)).numpy() for n in (1, 7, 40)]
        np.save({str(tmp_path / "y.npy")!r}, np.concatenate(results))
        print(program.device.id)
    """
    hidden = {"PATH": ""} if device.backend == "vulkan" else {}  # glslang
    assert run_script(script, DEVMEM_CACHE=str(tmp_path / "cache"), **hidden) == f"{device.id}\n"
    ids = np.concatenate([np.arange(n) for n in (1, 7, 40)])
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected(ids), atol=1e-3)
    assert not (tmp_path / "cache").exists()


def test_the_file_of_each_format_still_runs():
    assert len(format_samples.own()) == archive.FORMAT
    for path in format_samples.own():
        format_samples.check(devmem.load(path))


def test_loading_imports_little(saved):
    script = f"""
        import numpy as np, devmem
        devmem.load({str(saved)!r})(np.arange(3))
        print(*sys.modules)
    """
    loaded = set(run_script(script).split())
    layers = {name.split(".")[1] for name in loaded if name.startswith("devmem.")}
    assert layers == {"errors", "spec", "lru", "hal", "memory", "runtime", "vendor"}
    assert not loaded & {"devmem_shaders.ir", "importlib.metadata", "hashlib", "logging"}


def test_it_keeps_the_form_of_its_results_and_its_figures(cpu, path):
    Pair = namedtuple("Pair", "sum count")

    def function(x, y):
        return {"pair": Pair(x + y, 2), "rest": [x @ WEIGHTS, None, float("inf"), "text"]}

    x = np.ones((3, 32), np.float32)
    program = devmem.compile(function, x, x, device=cpu)
    program.save(path)
    loaded = devmem.load(path)
    assert loaded.inputs == program.inputs
    assert loaded.memory == replace(program.memory, first_run_bytes=program.memory.total_bytes)
    results = loaded(x, y=2 * x)
    assert (results["pair"].sum.numpy() == 3).all() and results["pair"].count == 2
    assert results["rest"][1:] == [None, float("inf"), "text"]
    np.testing.assert_allclose(results["rest"][0].numpy(), x @ WEIGHTS, atol=1e-4)
    assert loaded.memory.total_bytes == program.memory.total_bytes
    loaded.save(path)  # over the file that it maps
    assert (devmem.load(path)(x, x)["pair"].sum.numpy() == 2).all()
    np.testing.assert_allclose(loaded(x, x)["rest"][0].numpy(), x @ WEIGHTS, atol=1e-4)


def test_it_keeps_the_shapes_that_have_run_and_their_weights_once(cpu, path):
    weights = np.ones((512, 512), np.float32)
    program = devmem.compile(lambda x: x @ weights, devmem.Spec((20, 512)), device=cpu)
    inputs = [np.ones((n, 512), np.float32) for n in (20, 30, 40)]
    for x in inputs:
        program(x)
    program.save(path)
    assert all((devmem.load(path)(x).numpy() == 512).all() for x in inputs)
    assert len(program.executables()) > 1 and path.stat().st_size < 1.2 * weights.nbytes


def test_a_program_in_bands_keeps_its_limit(cpu, path):
    photo, limit = np.random.default_rng(0).integers(0, 256, (300, 400), np.uint8), 1 << 16
    program = devmem.compile(
        lambda x: ops.gaussian5x5(ops.gaussian5x5(x)), photo, device=cpu, memory_limit=limit
    )
    program.save(path)
    loaded = devmem.load(path)
    assert np.array_equal(loaded(photo).numpy(), program(photo).numpy())
    assert 0 < loaded.memory.pool_bytes <= limit


def test_a_fault_is_reported_as_it_was(saved):
    program = devmem.load(saved)
    with pytest.raises(errors.OutOfRange, match="It is 77"):
        program(np.array([1, 77])).numpy()
    check(program, 5)


@pytest.mark.parametrize("length", [0, 41, 1000])
def test_a_shape_outside_its_ranges_is_refused(saved, length):
    program = devmem.load(saved)
    with pytest.raises(errors.ShapeError, match=f"Axis 0 of input ids is {length}, .* 1 to 40"):
        program(np.zeros(length, np.int64))
    check(program, 40)


def test_other_inputs_are_refused(cpu, path):
    devmem.compile(network, ids_of(4), device=cpu).save(path)
    program = devmem.load(path)
    with pytest.raises(errors.ShapeError, match=r"is 5, but the program was saved for 4\."):
        program(ids_of(5))
    with pytest.raises(errors.DtypeError, match="must be int64"):
        program(np.zeros(4, np.float32))
    with pytest.raises(errors.InvalidArgument, match="Load its file in each process"):
        pickle.dumps(program)


@pytest.mark.parametrize("guarded", [False, True])
def test_an_input_at_an_odd_offset_is_read_and_written(cpu, path, guarded):
    def function(x):
        increment(x, x, grid=x.size)
        return x * 2

    devmem.compile(function, NUMBERS, device=cpu).save(path)
    with cpu.reopen(guarded=guarded) as device:
        region = device.allocate(NUMBERS.nbytes + 4).subregion(4, NUMBERS.nbytes)
        region.write(NUMBERS)
        result = devmem.load(path, device)(x := region.view(NUMBERS.shape, "int32"))
        assert np.array_equal(result.numpy(), 2 * NUMBERS + 2)
        assert np.array_equal(x.numpy(), NUMBERS + 1)
        del region, result, x


def test_any_damage_gives_an_error_or_changes_nothing(saved, tmp_path):
    content, ids, refused = saved.read_bytes(), ids_of(9), 0
    right, damaged = devmem.load(saved)(ids).numpy(), tmp_path / "damaged"
    ends = [*range(80), *range(len(content) - 400, len(content))]
    for at in [*ends, *range(4096, len(content), 211)]:
        damaged.unlink(missing_ok=True)
        damaged.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        try:
            assert np.array_equal(devmem.load(damaged)(ids).numpy(), right)
        except errors.InvalidModel as error:
            assert str(error).startswith(f"{damaged} ")
            refused += 1
    assert refused > len(content) // 300


@pytest.mark.parametrize("share", [0, 0.001, 0.3, 0.9, 0.9999])
def test_a_truncated_file_is_refused(saved, share):
    os.truncate(saved, int(share * saved.stat().st_size))
    with pytest.raises(errors.InvalidModel, match="truncated, damaged or not a saved program"):
        devmem.load(saved)


def test_other_files_are_refused(saved, tmp_path):
    np.savez(tmp_path / "arrays.npz", x=NUMBERS)
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with (
            zipfile.ZipFile(saved) as old,
            zipfile.ZipFile(tmp_path / f"{compression}", "w") as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name), compression)
    for name in ("arrays.npz", "0", "8", "missing", "."):
        with pytest.raises(errors.InvalidModel):
            devmem.load(tmp_path / name)
    with pytest.raises(errors.DtypeError, match="path"):
        devmem.load(3)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(format=archive.FORMAT + 1),
        lambda manifest: manifest["fields"].update(Novelty=["size"]),
        lambda manifest: manifest["fields"]["Step"].append("novelty"),
    ],
)
def test_a_file_from_a_later_release_is_refused(saved, change):
    rewritten(saved, change)
    with pytest.raises(errors.Unsupported, match="from a later release"):
        devmem.load(saved)


def test_a_file_for_another_processor_is_refused(cpu, path):
    arm = cpu.adapter.handle.architecture == "aarch64"
    foreign = built_for(cpu, "haswell" if arm else "cortex-a76")
    devmem.compile(network, IDS, device=foreign).save(path)
    for device in (None, foreign):
        with pytest.raises(errors.DeviceMismatch, match=r"built for cpu .* lacks .*(aarch|x86_)64"):
            devmem.load(path, device)


def test_weights_are_packed_for_a_processor_that_cannot_run_here(cpu, path):
    """This one stands in for both, with another layout than its own."""
    name = "cortex-a53" if cpu.adapter.handle.architecture == "aarch64" else "x86-64"
    adapter = replace(cpu.plugin.adapter_for(name), packer=cpu.adapter)
    devmem.compile(network, IDS, device=devmem.Device("cpu", 0, cpu.plugin, adapter)).save(path)
    check(devmem.load(path), 17)


def test_a_file_for_another_device_is_refused(saved, cpu, path):
    with pytest.raises(errors.DeviceMismatch, match="has a max_groups of only 7"):
        devmem.load(saved, cpu.reopen(max_groups=7))
    vulkan = first_device("vulkan")
    with pytest.raises(errors.DeviceMismatch, match="is a device of the vulkan backend"):
        devmem.load(saved, "vulkan")
    devmem.compile(network, ids_of(3), device=vulkan).save(path)
    rewritten(path, lambda manifest: manifest["device"].update(driver="an older one"))
    with pytest.raises(errors.DeviceMismatch, match="needs an older one"):
        devmem.load(path)


def test_a_failed_save_leaves_the_old_file(saved, cpu, monkeypatch):
    content, program = saved.read_bytes(), devmem.compile(network, ids_of(3), device=cpu)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(zipfile.ZipFile, "writestr", interrupt)
    with pytest.raises(KeyboardInterrupt):
        program.save(saved)
    with pytest.raises(errors.Unsupported, match="cannot hold a set"):
        devmem.compile(lambda x: (x + 1, {1}), NUMBERS, device=cpu).save(saved)
    with pytest.raises(errors.InvalidArgument, match="not a regular file"):
        program.save(saved.parent)
    assert [*saved.parent.iterdir()] == [saved] and saved.read_bytes() == content


@linux
def test_weights_are_mapped_and_unused_rows_take_no_memory(cpu, path):
    table = np.arange(16 << 20, dtype=np.int32).reshape(-1, 256)
    devmem.compile(lambda ids: ops.gather(table, ids), ids_of(4), device=cpu).save(path)
    program = devmem.load(path)
    assert np.array_equal(program(ids_of(4)).numpy(), table[ids_of(4)])
    lines = Path("/proc/self/smaps").read_text().partition(f"{path}\n")[2].splitlines()
    sizes = {x.split(":")[0]: int(x.split()[1]) << 10 for x in lines[:16]}
    assert sizes["Size"] >= table.nbytes > 8 * sizes["Rss"] > 0 == sizes["Anonymous"]


@pytest.mark.parametrize("name", ["cortex-a53", "cortex-a76", "cascadelake"])
def test_another_processors_dot_products_of_constants_are_computed_here(cpu, path, name):
    a, b = np.arange(7 * 40, dtype=np.uint8).reshape(7, 40), (40 * WEIGHTS[:20, :16]).astype("i1")
    b = np.vstack([b, -b[::-1] // 2])
    device = devmem.Device(
        "cpu", 0, cpu.plugin, replace(cpu.plugin.adapter_for(name), packer=cpu.adapter)
    )
    x = np.zeros((7, 16), np.int32)
    devmem.compile(lambda x: x + ops.quantized_matmul(a, b, 5), x, device=device).save(path)
    with zipfile.ZipFile(path) as file:
        assert ((a.astype("i4") - 5) @ b).tobytes() in file.read("weights.bin")


def test_the_format_page_names_every_record():
    page = (Path(__file__).parents[2] / "docs" / "file-format.md").read_text(encoding="utf-8")
    assert [name for name in records.RECORDS if f"`{name}`" not in page] == []
