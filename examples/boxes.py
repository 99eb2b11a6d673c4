"""Find everyday objects in a photo with DETR, and save it with a named box around each.

python -m benchmarks.zoo detr  # exports the model once, and prints its path
python examples/boxes.py MODEL [PHOTO] [-o boxes.png] [--threshold 0.9]
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from PIL import ImageDraw, ImageOps

import devmem
from devmem.demo import photos

LONGEST_SIDE = 800


def main() -> None:
    parser = argparse.ArgumentParser(description="Find everyday objects in a photo.")
    parser.add_argument("model", type=Path, help="DETR's model.onnx, beside its config.json")
    parser.add_argument("photo", type=Path, nargs="?", help="default: a cup of coffee")
    parser.add_argument("-o", "--output", type=Path, default=Path("boxes.png"))
    parser.add_argument("--threshold", type=float, default=0.9, help="the lowest score to report")
    options = parser.parse_args()
    if options.photo and options.photo.resolve() == options.output.resolve():
        parser.error("the output would replace the photo; choose another with -o")
    picture = photos.load(options.photo) if options.photo else photos.sample("coffee")
    scaled = np.asarray(ImageOps.contain(picture, (LONGEST_SIDE, LONGEST_SIDE)), np.float32)
    pixels = ((scaled / 255 - photos.MEAN) / photos.DEVIATION).transpose(2, 0, 1)[None]

    logits, boxes = devmem.onnx.load(options.model)(pixels)
    scores = devmem.ops.softmax(logits, -1).numpy()[0, :, :-1]  # The last class is "nothing".

    names = json.loads(options.model.with_name("config.json").read_bytes())["id2label"]
    draw = ImageDraw.Draw(picture)
    for query, label in np.argwhere(scores > options.threshold):
        centre, size = boxes.numpy()[0, query].reshape(2, 2) * picture.size
        caption = f"{names[str(label)]} {scores[query, label]:.2f}"
        draw.rectangle([*centre - size / 2, *centre + size / 2], outline="lime", width=2)
        draw.text(tuple(centre - size / 2 + 4), caption, fill="lime", font_size=16)
        print(caption)
    picture.save(options.output)


if __name__ == "__main__":
    try:
        main()
    except (devmem.Error, OSError, ValueError) as error:  # the last two: Pillow cannot save there
        sys.exit(f"boxes: {error}")
