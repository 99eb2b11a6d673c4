"""`python -m devmem.conformance`: check that each backend keeps every promise."""

import sys

from devmem_conformance.command import main

if __name__ == "__main__":
    sys.exit(main())
