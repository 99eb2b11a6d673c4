"""Track a grid of points from one frame to another, and save the first with their tracks.

python examples/tracking.py [OLD NEW] [-o tracking.png]
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import devmem
from devmem import ops
from devmem.demo import photos

POINTS_ACROSS = 36
MOST_DRIFT = 1.0


def track_both_ways(old: devmem.Tensor, new: devmem.Tensor, points: devmem.Tensor) -> tuple:
    """A track is trusted if it also leads back to where it began."""
    old, new = ops.to_grey(old), ops.to_grey(new)
    there, found = ops.optical_flow(old, new, points)
    back, returned = ops.optical_flow(new, old, there)
    drift = ops.max(abs(back - points), axis=1)
    return there, (found & returned != 0) & (drift < MOST_DRIFT)


def stereo_pair() -> list[Image.Image]:
    """Two views of a motorcycle, from the Middlebury 2014 stereo benchmark."""
    from skimage import data

    return [Image.fromarray(view) for view in data.stereo_motorcycle()[:2]]


def main() -> None:
    parser = argparse.ArgumentParser(description="Track points between two frames.")
    parser.add_argument("frames", nargs="*", type=Path, help="two; default: a stereo pair")
    parser.add_argument("-o", "--output", type=Path, default=Path("tracking.png"))
    options = parser.parse_args()
    if len(options.frames) not in (0, 2):
        parser.error("give two frames, or none")
    if options.output.resolve() in [frame.resolve() for frame in options.frames]:
        parser.error("the output would replace a frame; choose another with -o")
    old, new = [photos.load(frame) for frame in options.frames] or stereo_pair()

    gap = max(old.size) / POINTS_ACROSS
    points = np.mgrid[gap / 2 : old.width : gap, gap / 2 : old.height : gap].reshape(2, -1).T
    inputs = np.asarray(old), np.asarray(new), points.astype(np.float32)
    program = devmem.compile(track_both_ways, *inputs)
    ends, trusted = (result.numpy() for result in program(*inputs))

    draw = ImageDraw.Draw(old)
    for (x, y), end in zip(points[trusted].tolist(), ends[trusted].tolist(), strict=True):
        draw.line((x, y, *end), fill="lime")
        draw.ellipse((x - 2, y - 2, x + 2, y + 2), fill="yellow")
    old.save(options.output)
    print(
        f"{options.output}: {trusted.sum()} of {len(points)} points, tracked on "
        f"{program.device.id} with a pool of {program.memory.pool_bytes:,} bytes"
    )


if __name__ == "__main__":
    try:
        main()
    except (devmem.Error, OSError, ValueError) as error:  # the last two: Pillow cannot save there
        sys.exit(f"tracking: {error}")
