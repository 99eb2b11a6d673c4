"""Models that people ship, with realistic seeded inputs. `python -m benchmarks.zoo` gets them."""

from benchmarks.zoo.cases import CASES, Case
from benchmarks.zoo.files import NotExported, path

__all__ = ["CASES", "Case", "NotExported", "path"]
