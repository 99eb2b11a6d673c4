"""Find the edges of a photo on the best device, and save them as a picture.

python examples/edges.py [PHOTO] [-o edges.png] [--low 40] [--high 100]
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import devmem
from devmem import ops
from devmem.demo import photos


def main() -> None:
    parser = argparse.ArgumentParser(description="Find the edges of a photo.")
    parser.add_argument("photo", nargs="?", type=Path, help="default: a photo of an astronaut")
    parser.add_argument("-o", "--output", type=Path, default=Path("edges.png"))
    parser.add_argument("--low", type=float, default=40, help="weaker gradients are never edges")
    parser.add_argument("--high", type=float, default=100, help="stronger gradients start an edge")
    options = parser.parse_args()
    if options.photo and options.photo.resolve() == options.output.resolve():
        parser.error("the output would replace the photo; choose another with -o")
    photo = np.asarray(photos.load(options.photo) if options.photo else photos.sample("astronaut"))

    def find_edges(x: devmem.Tensor) -> devmem.Tensor:
        return ops.canny(ops.gaussian5x5(ops.to_grey(x)), options.low, options.high)

    program = devmem.compile(find_edges, photo)
    edges = program(photo).numpy()
    Image.fromarray(edges).save(options.output)
    print(
        f"{options.output}: {np.count_nonzero(edges):,} edge pixels, found on {program.device.id} "
        f"with a pool of {program.memory.pool_bytes:,} bytes"
    )


if __name__ == "__main__":
    try:
        main()
    except (devmem.Error, OSError, ValueError) as error:  # the last two: Pillow cannot save there
        sys.exit(f"edges: {error}")
