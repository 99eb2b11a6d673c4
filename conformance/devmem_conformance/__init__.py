"""The conformance suite: `python -m devmem.conformance`. These names are what a case needs."""

from devmem_conformance import check
from devmem_conformance.catalogue import MissingCapability, case, require

__all__ = ["MissingCapability", "case", "check", "require"]
