"""Print the text in a picture. The rapidocr package does the work, on devmem.

pip install rapidocr
python examples/read.py [PICTURE]
"""

import argparse
import sys
from pathlib import Path

from PIL import Image
from skimage import data

import devmem.onnx
from devmem.demo import photos


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the text in a picture.")
    parser.add_argument("picture", type=Path, nargs="?", help="default: a scanned page")
    path = parser.parse_args().picture
    picture = photos.load(path) if path else Image.fromarray(data.page())

    sys.modules["onnxruntime"] = devmem.onnx  # In your own code, change the import instead.
    from rapidocr import RapidOCR

    print(*RapidOCR(params={"Global.log_level": "error"})(picture).txts or (), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except devmem.Error as error:
        sys.exit(f"read: {error}")
