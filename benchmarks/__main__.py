"""Measure devmem beside its peers. A ratio is the peer's figure over ours: above 1, we win."""

import argparse
import importlib
import json
import pkgutil
import platform
import sys
from importlib import metadata
from pathlib import Path

from rich.console import Console

import benchmarks
import devmem
from benchmarks.harness import Bench
from benchmarks.harness.summary import standings, summary

_PEER_MODULES = {
    "cupy",
    "cv2",
    "llama_cpp",
    "ncnn",
    "onnxruntime",
    "openvino",
    "pyopencl",
    "tinygrad",
    "torch",
}
_WIDTH_IN_FILES = 160


def _families() -> list[str]:
    modules = pkgutil.iter_modules(benchmarks.__path__)
    return [module.name for module in modules if not (module.ispkg or module.name[0] == "_")]


def _parse_options() -> argparse.Namespace:
    families = _families()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", metavar="FAMILY", help=f"{', '.join(families)} (default: all)")
    add("--backend", action="append", metavar="NAME", help="a backend or device (repeatable)")
    add("--only", default="", metavar="TEXT", help="keep the cases whose name contains TEXT")
    add("--seconds", type=float, default=1.0, help="time for each contender in each case")
    add("--seeded-weights", action="store_true", help="random weights: nothing is downloaded")
    add("--json", type=Path, metavar="FILE", help="also write the figures to FILE")
    options = parser.parse_args()
    if unknown := [name for name in options.families if name not in families]:
        parser.error(f"no family {', '.join(unknown)}; choose from {', '.join(families)}")
    options.families = options.families or families
    return options


def _hardware(bench: Bench) -> str:
    return (
        f"{devmem.device('cpu').name}, {bench.threads} threads, "
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    )


def _peer_versions() -> dict[str, str]:
    distributions = metadata.packages_distributions()
    used = sorted(_PEER_MODULES & sys.modules.keys() & distributions.keys())
    return {name: metadata.version(name) for module in used for name in distributions[module]}


def _measure(options: argparse.Namespace) -> Bench:
    console = Console(markup=False, width=None if sys.stdout.isatty() else _WIDTH_IN_FILES)
    devices = [devmem.device(name) for name in options.backend or []] or devmem.devices()
    bench = Bench(devices, options.seconds, options.only, options.seeded_weights)
    console.print(f"Hardware: {_hardware(bench)}")
    console.print("Times are the best of interleaved rounds. Ratios are peer over devmem.")
    for family in options.families:
        module = importlib.import_module(f"benchmarks.{family}")
        if not hasattr(module, "run"):
            console.print(f"Not run: {family} has its own command, python -m {module.__name__}")
            continue
        print(f"Measuring {family}...", file=sys.stderr)
        bench.family, shown = family, len(bench.tables)
        try:
            module.run(bench)
        finally:  # An interrupted family still shows what it measured.
            for table in bench.tables[shown:]:
                if table.rows or table.omitted:
                    console.print(table)
    if results := standings(bench.tables):
        console.print(summary(results))
    versions = (f"{name} {version}" for name, version in _peer_versions().items())
    console.print(f"Versions: {', '.join(versions) or 'no peer was used'}")
    return bench


def main() -> int | str:
    options = _parse_options()
    try:
        bench = _measure(options)
    except devmem.Error as error:
        return f"benchmarks: {error}"
    tables = [table for table in bench.tables if table.rows]
    if not tables:
        return "benchmarks: no case matches these options."
    if options.json:
        report = {
            "hardware": _hardware(bench),
            "versions": _peer_versions(),
            "tables": [table.as_json() for table in tables],
            "summary": [vars(each) | {"geometric_mean": each.mean} for each in standings(tables)],
        }
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(report, indent=2))
    return int(any(table.failed for table in tables))


if __name__ == "__main__":
    sys.exit(main())
