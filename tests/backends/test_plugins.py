"""Plugins as a vendor installs them, each test in a process of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from devmem.cli import main

WORKING = """
from dataclasses import replace
from devmem_cpu import CpuBackend

class Plugin(CpuBackend):
    preference = {preference}
    def adapters(self):
        return [replace(adapter, kind="gpu") for adapter in super().adapters()]

backend = Plugin()
"""
BROKEN = {
    "raises": ("raise OSError('libacme.so is missing')", "OSError: libacme.so is missing"),
    "exits": ("raise SystemExit(3)", "SystemExit"),
    "garbled": ("def", "SyntaxError"),
    "empty": ("", "has no attribute 'backend'"),
    "a_class": ("from devmem_cpu import CpuBackend as backend", "must name an instance"),
    "too_new": (WORKING.format(preference=0) + "Plugin.api_version = 99", "version 99"),
    "no_device": (WORKING.format(preference=0) + "Plugin.adapters = lambda _: []", "no device"),
    "nonsense": (WORKING.format(preference="'x'") + "Plugin.adapters = lambda _: [1]", "'int'"),
}


def install(folder, plugins):
    metadata = folder / "plugins-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1\n")
    entries = "".join(f"{name} = plugin_{name}:backend\n" for name in plugins)
    (metadata / "entry_points.txt").write_text(f"[devmem.backends]\n{entries}")
    for name, source in plugins.items():
        (folder / f"plugin_{name}.py").write_text(source)


def python(folder, *arguments):
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "DEVMEM_DEVICE": ""}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


def output(folder, *arguments):
    result = python(folder, *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_broken_plugins_are_explained_and_harm_no_other(tmp_path):
    sources = {name: source for name, (source, _) in BROKEN.items()}
    install(tmp_path, sources | {"works": WORKING.format(preference=99), "cpu": "1 / 0"})
    report = json.loads(output(tmp_path, "-m", "devmem", "devices", "--json"))
    assert {"cpu:0", "works:0"} <= {device["id"] for device in report["devices"]}
    text = output(tmp_path, "-m", "devmem", "devices")
    for name, (_, cause) in BROKEN.items():
        assert cause in report["unavailable"][name]
        assert f"{name} is unavailable\n  {report['unavailable'][name]}" in text
    assert "The default device is works:0" in text


def test_the_default_is_the_preferred_gpu_and_starts_no_other_driver(tmp_path):
    never = WORKING.format(preference=98) + "Plugin.adapters = lambda _: print('started')"
    install(tmp_path, {"first": never, "second": WORKING.format(preference=99)})
    assert output(tmp_path, "-c", "import devmem; print(devmem.device().id)") == "second:0\n"


def test_a_wrong_default_names_its_variable(monkeypatch, capsys):
    monkeypatch.setenv("DEVMEM_DEVICE", "cpu:7")
    assert main(["devices"]) == 1
    assert "DEVMEM_DEVICE is 'cpu:7'. There is no device" in capsys.readouterr().err


def test_a_new_backend_installs_and_passes_the_memory_level(tmp_path):
    package, site = tmp_path / "my package", tmp_path / "site"
    assert main(["new-backend", "acme_2", "-o", str(package)]) == 0
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    output(site, "-m", "pip", "install", *offline, "--target", str(site), str(package))
    output(site, "-m", "devmem.conformance", "--backend", "acme_2", "memory")
    result = python(site, "-c", "import devmem; devmem.device('acme_2').tensor([1.0]) * 2.0")
    assert "Acme2Driver.build has no compiler yet for:\nkernel void" in result.stderr


@pytest.mark.parametrize("name", ["", "Acme", "../x", "2d", "a-b", "a_", "é", "a\n", "a" * 33])
def test_a_name_that_cannot_be_a_package_is_refused(tmp_path, capsys, name):
    assert main(["new-backend", name, "-o", str(tmp_path)]) == 1
    assert "cannot name a backend" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["cpu", "shaders"])
def test_a_taken_name_is_refused(tmp_path, capsys, name):
    assert main(["new-backend", name, "-o", str(tmp_path)]) == 1
    assert "is taken" in capsys.readouterr().err


def test_existing_files_are_never_overwritten(tmp_path, capsys):
    (tmp_path / "README.md").write_text("mine")
    assert main(["new-backend", "acme", "-o", str(tmp_path)]) == 1
    assert "not empty" in capsys.readouterr().err
    assert (tmp_path / "README.md").read_text() == "mine"


def test_the_example_and_the_template_import_only_the_vendor_kit(tmp_path):
    assert main(["new-backend", "acme", "-o", str(tmp_path)]) == 0
    example = Path(__file__).parents[2] / "examples" / "devmem-webgpu"
    for folder, package in (example, "devmem_webgpu"), (tmp_path, "devmem_acme"):
        text = "".join(path.read_text() for path in (folder / package).glob("*.py"))
        imported = set(re.findall(r"^\s*(?:from|import) (devmem\S*)", text, re.MULTILINE))
        assert {name for name in imported if not name.startswith(package)} == {"devmem.vendor"}
