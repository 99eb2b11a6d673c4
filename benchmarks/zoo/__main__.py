"""Download or export the models, into $DEVMEM_MODELS or else devmem's cache folder."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.zoo import files


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(files.NAMES))
    parser.add_argument(
        "--exporter",
        default=sys.executable,
        metavar="PYTHON",
        help="an interpreter that has the packages of benchmarks/zoo/exporters.txt",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in files.NAMES]:
        parser.error(f"no model {', '.join(unknown)}")
    for name in options.names or files.NAMES:
        try:
            found = files.path(name)
        except files.NotExported:
            script = Path(__file__).with_name("export.py")
            subprocess.run([options.exporter, script, name, files.folder()], check=True)
            found = files.path(name)
        print(f"{name}: {found}", flush=True)


if __name__ == "__main__":
    main()
