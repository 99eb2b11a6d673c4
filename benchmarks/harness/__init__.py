"""What every family shares: fair timing, checks and tables of ratios.

    def run(bench: Bench) -> None:
        for device in bench.devices:
            table = bench.table("Filters", device)
            table.compare(
                "blur 1080p",
                ours=lambda: prepare_blur(device),       # prepares, and returns the call to time
                peers={"OpenCV": prepare_opencv_blur},   # may raise ImportError or NotMeasured
                check=close_to(expected, tolerance=0),
            )

A timed call returns only when its work is complete. For figures that are not times, such as
bytes, use `table.add`.
"""

from benchmarks.harness.bench import Bench
from benchmarks.harness.table import NotMeasured, Prepare, Table
from benchmarks.harness.timing import Check, Run, WrongResult, close_to, repeated

__all__ = [
    "Bench",
    "Check",
    "NotMeasured",
    "Prepare",
    "Run",
    "Table",
    "WrongResult",
    "close_to",
    "repeated",
]
