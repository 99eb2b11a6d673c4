"""Sentences, pictures and speech for the models, the same on every run."""

import functools
import json
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from benchmarks.zoo.files import path
from devmem.demo import photos

Array = NDArray[Any]
Feed = dict[str, Array]

SPEECH_RATE = 16_000
SPOKEN = "The quick brown fox jumps over the lazy dog."
_PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001
_PROSE = (
    "The morning train was late again, so she walked along the river and watched the boats unload "
    "their crates of apples. A bakery on the corner had just opened, and the smell of fresh bread "
    "drew a small crowd. Nobody seemed to be in a hurry. By noon the clouds had cleared, children "
    "were playing in the square, and an old man explained to anyone who would listen how the "
    "bridge had been rebuilt after the great flood."
)


def sentence(words: int, seed: int = 0) -> str:
    prose = _PROSE.split()
    start = int(np.random.default_rng(seed).integers(len(prose)))
    return " ".join(prose[(start + k) % len(prose)] for k in range(words))


def tokens(model: str, count: int, seed: int = 0) -> Array:
    """Return prose as `count` of a model's tokens, in a batch of one."""
    ids = _tokenizer(model).encode(sentence(count, seed), padding=None, truncation=None).ids
    return np.array([[*ids[: count - 1], ids[-1]]], np.int64)


@functools.cache
def _tokenizer(model: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(path(model, "tokenizer.json"))).compile()


def photo(height: int, width: int, seed: int = 0) -> Array:
    """Return a photo in NCHW, from 0 to 1."""
    name = ("astronaut", "chelsea", "coffee")[seed % 3]
    return _planes(photos.sample(name).resize((width, height)))


def page(height: int, width: int, seed: int = 0) -> Array:
    """Return printed lines, 48 pixels apart, in NCHW from -1 to 1."""
    picture = Image.new("RGB", (width, height), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(30)
    for top in range(0, height, 48):
        pen.text((6, top + 4), sentence(math.ceil(width / 100), seed + top), "black", font)
    return 2 * _planes(picture) - 1


def _planes(picture: Image.Image) -> Array:
    return np.ascontiguousarray(np.asarray(picture, np.float32).transpose(2, 0, 1)[None] / 255)


def phonemes(seed: int = 0) -> Feed:
    """Return Piper's inputs for `SPOKEN` without its first `seed` words, and without noise."""
    numbers = json.loads(path("piper", "config.json").read_bytes())["phoneme_id_map"]
    words = _PHONEMES.split()
    symbols = "^_" + "_".join(" ".join(words[seed % len(words) :])) + "_$"
    ids = np.array([[numbers[symbol][0] for symbol in symbols]], np.int64)
    scales = np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([ids.size], np.int64), "scales": scales}


def speech(seed: int = 0) -> Array:
    """Return what Piper says for `phonemes(seed)`, at `SPEECH_RATE`."""
    wave = reference("piper", phonemes(seed))["output"].ravel()
    times = np.arange(0, wave.size, 22_050 / SPEECH_RATE)
    return np.interp(times, np.arange(wave.size), wave).astype(np.float32)


def log_mel(wave: Array) -> Array:
    """Return Whisper's features of up to 30 s of speech."""
    padded = np.pad(np.pad(wave, (0, 30 * SPEECH_RATE - wave.size)), 200, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[::160][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:-1])) ** 2
    step = math.log(6.4) / 27  # Slaney's scale is linear up to mel 15, or 1 kHz.
    mels = np.linspace(0, 15 + math.log(8) / step, 82)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(400, 1 / SPEECH_RATE)
    bank = [
        np.interp(hertz, edges[k : k + 3], [0, 2 / (edges[k + 2] - edges[k]), 0]) for k in range(80)
    ]
    levels = np.log10(np.maximum(np.array(bank) @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - 8)[None] / 4 + 1).astype(np.float32)


def reference(model: str, feed: Feed, file: str = "") -> Feed:
    """Return ONNX Runtime's outputs by name, for inputs that an earlier run has to make."""
    from benchmarks.runtimes.with_onnxruntime import session

    runner = session(path(model, file), threads=1)
    names = (each.name for each in runner.get_outputs())
    return dict(zip(names, runner.run(None, feed), strict=True))
