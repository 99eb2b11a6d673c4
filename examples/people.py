"""Find the people in a photo with OpenCV's trained HOG model, and save it with boxes around them.

python examples/people.py PHOTO [-o people.png] [--threshold 0.3]

The model knows upright people, seen from head to foot and at least 100 pixels tall.
It comes with OpenCV 4: pip install "opencv-python-headless<5"
"""

import argparse
import sys
from pathlib import Path

import cv2
import numpy as np
from PIL import ImageDraw

import devmem
from devmem import ops
from devmem.demo import photos


def main() -> None:
    parser = argparse.ArgumentParser(description="Find the standing people in a photo.")
    parser.add_argument("photo", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("people.png"))
    parser.add_argument("--threshold", type=float, default=0.3, help="the lowest score to report")
    options = parser.parse_args()
    if options.photo.resolve() == options.output.resolve():
        parser.error("the output would replace the photo; choose another with -o")
    picture = photos.load(options.photo)
    photo = np.asarray(picture)
    detector = cv2.HOGDescriptor_getDefaultPeopleDetector().ravel()
    model = ops.HogModel(ops.HogGeometry(), weights=detector[:-1], bias=detector[-1])

    device = devmem.device()
    hits = ops.hog_detect(
        device.tensor(photo), model, options.threshold, scale_step=1.05, nms=True, min_distance=40
    )
    people = hits.numpy()
    draw = ImageDraw.Draw(picture)
    for x, y, width, height, _, score in people.tolist():
        draw.rectangle((x, y, x + width, y + height), outline="lime", width=2)
        draw.text((x + 4, y + 2), f"{score:.2f}", fill="lime")
    picture.save(options.output)
    print(f"{options.output}: {len(people)} found on {device.id}")


if __name__ == "__main__":
    try:
        main()
    except (devmem.Error, OSError, ValueError) as error:  # the last two: Pillow cannot save there
        sys.exit(f"people: {error}")
