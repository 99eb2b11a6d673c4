"""The detection and tracking examples save their pictures."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage import data

EXAMPLES = Path(__file__).parents[2] / "examples"
LIME = 0, 255, 0


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run_example(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return np.asarray(Image.open(f"{name}.png"))

    return run_example


def test_people_draws_boxes(run, tmp_path):
    Image.fromarray(data.camera()).save(tmp_path / "photo.png")
    picture = run("people", "photo.png", "--threshold", "-0.5")
    assert (picture == LIME).all(axis=2).sum() > 2 * (64 + 128)


def test_people_names_a_missing_photo(run):
    with pytest.raises(SystemExit, match=r"Cannot read missing\.png"):
        run("people", "missing.png")


def test_tracking_draws_most_tracks(run, capsys):
    assert (run("tracking") == LIME).all(axis=2).sum() > 5000
    trusted, _, points = capsys.readouterr().out.split()[1:4]
    assert int(trusted) > int(points) / 2
