"""`devmem demo`, as a user runs it."""

import os
import socket
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

import devmem
from devmem.cli import main
from devmem.demo import networks, photos


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_network(monkeypatch):
    def refuse(name):
        raise networks.DownloadFailed("No network in this test.")

    monkeypatch.setattr(networks, "model_path", refuse)


def test_demo_names_the_cat(device, pretrained, capsys):
    pretrained("resnet18")

    assert main(["demo", "--device", device.id]) == 0

    [row] = [line for line in capsys.readouterr().out.splitlines() if "Egyptian cat (285)" in line]
    assert device.id in row
    assert row.count("MiB") == 2


def test_saved_picture_shows_the_edges_that_opencv_finds(without_network):
    assert main(["demo", "--device", "cpu"]) == 0

    blurred = cv2.GaussianBlur(np.asarray(photos.sample("chelsea").convert("L")), (5, 5), 0)
    strength = cv2.magnitude(*(cv2.Sobel(blurred, cv2.CV_32F, *axes) for axes in [(1, 0), (0, 1)]))
    saved = np.asarray(Image.open("out/chelsea-edges.png"))
    np.testing.assert_allclose(saved, 255 - np.minimum(1.5 * strength, 255), atol=1.01)


def test_large_photo_is_scaled_down(without_network):
    photos.sample("coffee").resize((2560, 800)).save("wide [red].jpg")

    assert main(["demo", "wide [red].jpg", "--device", "cpu"]) == 0

    assert Image.open("out/wide [red]-edges.png").size == (1280, 400)


def test_demo_says_how_to_get_missing_backends(cpu, without_network, monkeypatch, capsys):
    monkeypatch.setattr(devmem, "devices", lambda: [cpu])
    monkeypatch.setattr(devmem, "unavailable", lambda: {"vulkan": "Install '.[vulkan]'."})

    assert main(["demo"]) == 0

    assert "Not available: vulkan. Install '.[vulkan]'." in capsys.readouterr().out


def test_networks_are_kept_in_devmems_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVMEM_CACHE", str(tmp_path))
    assert networks.model_path("mobilenetv3_small", seeded=True).is_relative_to(tmp_path)


def test_offline_demo_filters_and_says_why_it_cannot_classify(tmp_path):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        offline = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed_port.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "DEVMEM_CACHE": str(tmp_path / "cache"),
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-m", "devmem", "demo", "--device", "cpu"]
        result = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "not classified. Cannot download model.safetensors" in result.stdout
    assert "Retrying" not in result.stderr
    assert (tmp_path / "out" / "chelsea-edges.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.png"], "Cannot read absent.png"),
        (["notes.png"], "Cannot read notes.png"),
        (["cut.png"], "Cannot read cut.png"),
        (["cat.png", "-o", "cat.png"], "is the photo itself"),
        (["cat.png", "-o", "edges"], "End it in .png"),
    ],
)
def test_bad_arguments_get_a_message_and_harm_nothing(arguments, message, tmp_path, capsys):
    photos.sample("chelsea").save("cat.png")
    cat = (tmp_path / "cat.png").read_bytes()
    (tmp_path / "cut.png").write_bytes(cat[:1000])
    (tmp_path / "notes.png").write_text("not a picture")

    assert main(["demo", *arguments]) == 1

    assert message in capsys.readouterr().err
    assert (tmp_path / "cat.png").read_bytes() == cat


def test_photos_load_as_a_viewer_shows_them():
    grey = photos.sample("chelsea").convert("L")
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    grey.transpose(Image.Transpose.ROTATE_90).save("sideways.png", exif=sideways)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save("deep.png")
    grey.convert("P").save("palette.png")
    grey.convert("CMYK").save("print.tiff")
    Image.new("RGBA", (2, 2)).save("clear.png")

    for name in ["sideways.png", "deep.png", "palette.png", "print.tiff"]:
        np.testing.assert_array_equal(photos.load(name), grey.convert("RGB"), err_msg=name)
    assert photos.load("clear.png").getpixel((0, 0)) == (255, 255, 255)
