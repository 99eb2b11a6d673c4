"""Real models, and the packages and examples that use them, give ONNX Runtime's answers.

Models that are downloaded run on the CPU by default. Those that `python -m benchmarks.zoo` has to
export run with `--full`.
"""

import os
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from benchmarks import zoo
from benchmarks.harness import WrongResult
from benchmarks.runtimes.with_onnxruntime import session
from benchmarks.zoo import agreement, samples
from devmem.demo.networks import DownloadFailed
from devmem.onnx import InferenceSession

ROOT = Path(__file__).parents[2]
SMALL = ["magika", "minilm_int8", "piper", "ppocr_recognition", "silero_vad", "silero_vad_sequence"]


@pytest.fixture
def fetch(request):
    """Call a function that needs models. Without them: skip, but in CI downloads must work."""

    def call(function, *arguments):
        if request.config.getoption("seeded_weights"):
            pytest.skip("needs the real weights, and --seeded-weights was given")
        try:
            return function(*arguments)
        except zoo.NotExported as error:
            pytest.skip(str(error))
        except DownloadFailed as error:
            if os.environ.get("CI") == "true":
                raise
            pytest.skip(str(error))

    return call


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [x if x in SMALL else pytest.param(x, marks=pytest.mark.longest) for x in zoo.CASES]
)
def test_a_model_on_other_data_too(device, fetch, name):
    case = zoo.CASES[name]
    path = fetch(lambda: case.path)
    ours, theirs = InferenceSession(path, device=device), session(path, threads=1)
    for seed in range(3):
        feed = fetch(case.inputs, seed)
        case.agree(ours.run(None, feed), theirs.run(None, feed))
    del ours
    device.trim()


def test_wrong_results_are_noticed():
    boxes, scores, labels = np.float32([[0, 0, 9, 9], [5, 5, 20, 20]]), np.float32([1, 1]), [3, 4]
    expected = [boxes, scores, np.array(labels)]
    agreement.as_detections([x[::-1] for x in expected], expected)
    for agree in agreement.as_detections, agreement.elementwise, agreement.in_direction:
        agree(expected, expected)
        for wrong in boxes[::-1], boxes * 1.1, boxes * np.nan, boxes[:1], boxes.astype("f2"):
            with pytest.raises(WrongResult):
                agree([wrong, *expected[1:]], expected)


def with_both_classes(monkeypatch, module, answer):
    expected = answer()
    monkeypatch.setattr(module, "InferenceSession", InferenceSession)
    return answer(), expected


@pytest.mark.long
def test_the_magika_package(device, monkeypatch):
    from magika import Magika

    paths = [ROOT / "README.md", ROOT / "Makefile", ROOT / "pyproject.toml", Path(__file__)]

    def answer():
        return [(x.output.label, x.score) for x in Magika().identify_paths(paths)]

    ours, theirs = with_both_classes(monkeypatch, onnxruntime, answer)
    assert ours == [(label, pytest.approx(score, abs=1e-3)) for label, score in theirs]
    assert ours[-1][0] == "python"


@pytest.mark.long
@pytest.mark.longest
def test_the_rapidocr_package(device, monkeypatch):
    from rapidocr import RapidOCR
    from rapidocr.inference_engine.onnxruntime import main
    from skimage import data

    ours, theirs = with_both_classes(monkeypatch, main, lambda: RapidOCR()(data.page()))
    assert ours.txts == theirs.txts and len(ours.txts) > 3
    np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=1)


@pytest.mark.long
@pytest.mark.longest
def test_the_silero_vad_package(device, fetch, monkeypatch):
    torch, vad = map(pytest.importorskip, ("torch", "silero_vad"))
    speech = torch.from_numpy(np.tile(np.pad(fetch(samples.speech), samples.SPEECH_RATE), 2))

    def answer():
        return vad.get_speech_timestamps(speech, vad.load_silero_vad(onnx=True))

    ours, theirs = with_both_classes(monkeypatch, onnxruntime, answer)
    assert ours == theirs and len(ours) == 2


@pytest.fixture
def example(device, tmp_path):
    def run(name, *arguments):
        command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
        settings = os.environ | {"DEVMEM_DEVICE": device.id}
        return subprocess.check_output(command, cwd=tmp_path, env=settings, encoding="utf-8")

    return run


@pytest.mark.long
@pytest.mark.longest
def test_reading(example):
    assert "markers of the coins" in example("read")


@pytest.mark.long
@pytest.mark.longest
def test_speaking(example, fetch, tmp_path):
    fetch(zoo.path, "piper")
    example("speak", samples.SPOKEN)
    with wave.open(str(tmp_path / "speech.wav")) as sound:
        levels = np.frombuffer(sound.readframes(-1), np.int16)
        assert 2 < levels.size / sound.getframerate() < 4 and levels.std() > 1000


@pytest.mark.long
@pytest.mark.longest
def test_boxes(example, fetch, tmp_path):
    assert "cup" in example("boxes", fetch(zoo.path, "detr"))
    assert (np.asarray(Image.open(tmp_path / "boxes.png")) == (0, 255, 0)).all(2).sum() > 1000


@pytest.mark.long
@pytest.mark.longest
def test_chatting(example, fetch):
    model, question = fetch(zoo.path, "smollm2"), "What is the capital of France?"
    assert "Paris" in example("chat", model, question, "--tokens", "12")
