"""The image operators give OpenCV's answers, on photos and on noise."""

import functools

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skimage import data

import devmem
from devmem import ops
from devmem_conformance import imaging

BORDERS = {
    "reflect101": cv2.BORDER_REFLECT_101,
    "replicate": cv2.BORDER_REPLICATE,
    "constant": cv2.BORDER_CONSTANT,
}
INTERPOLATIONS = {
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "area": cv2.INTER_AREA,
}
SIZES = [(1, 1), (1, 2), (2, 1), (3, 3), (4, 5), (7, 31), (33, 32), (8, 65), (240, 321), (5, 9001)]
KERNEL = np.random.default_rng(0).integers(-20, 40, (5, 7))


def noise(shape, dtype="uint8"):
    low, high = (0, 256) if dtype == "uint8" else (-32768, 32768)
    return np.random.default_rng(shape).integers(low, high, shape, "int32").astype(dtype)


@functools.cache
def pictures(channels):
    if channels == 1:
        return [data.camera(), data.chelsea()[..., 1].copy(), *map(noise, SIZES)]
    return [data.chelsea(), data.coffee(), *(noise((*size, 3)) for size in SIZES)]


def assert_near(result, expected, tolerance):
    result = result.numpy()
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert np.abs(result.astype("float32") - expected).max() <= tolerance


def check_gaussian(image, x, border="reflect101"):
    expected = cv2.GaussianBlur(image, (5, 5), 0, borderType=BORDERS[border])
    assert_near(ops.gaussian5x5(x, border=border), expected, 0)


def check_pyramid(image, x):
    for level in ops.gaussian_pyramid(x, 4):
        assert_near(level, image, 0)
        image = cv2.pyrDown(image)


def check_derivatives(image, x, size, border="reflect101"):
    pair = ops.scharr(x, border=border) if size == -1 else ops.sobel(x, size, border=border)
    for dy, result in enumerate(pair):
        expected = cv2.Sobel(image, cv2.CV_32F, 1 - dy, dy, ksize=size, borderType=BORDERS[border])
        assert_near(result, expected.astype("int32" if size == 7 else "int16"), 0)


def check_convolve(image, x, border="reflect101"):
    expected = cv2.filter2D(image, -1, KERNEL / KERNEL.sum(), borderType=BORDERS[border])
    assert_near(ops.convolve(x, KERNEL, border=border), expected, 1)


def check_scale(image, x, size, interpolation):
    expected = cv2.resize(image, size[::-1], interpolation=INTERPOLATIONS[interpolation])
    tolerance = 1e-4 * float(np.ptp(image) or 1e3) if image.dtype == "float32" else 1
    assert_near(
        ops.scale(x, size, interpolation), expected, tolerance * (interpolation != "nearest")
    )


def check_canny(image, x, low, high, aperture=3, norm="l1"):
    expected = cv2.Canny(image, low, high, apertureSize=aperture, L2gradient=norm == "l2")
    assert_near(ops.canny(x, low, high, aperture=aperture, norm=norm), expected, 0)


def check_everything(device, image):
    x, (height, width) = device.tensor(image), image.shape[:2]
    check_gaussian(image, x)
    check_pyramid(image, x)
    check_derivatives(image, x, 3)
    check_canny(image, x, 50, 150)
    for interpolation in INTERPOLATIONS:
        check_scale(image, x, (height * 2 // 3 + 1, width * 2 // 3 + 1), interpolation)
    if image.ndim == 3:
        assert_near(ops.to_grey(x), cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), 0)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("border", BORDERS)
def test_filters(cpu, channels, border):
    for image in pictures(channels):
        x = cpu.tensor(image)
        check_gaussian(image, x, border)
        check_pyramid(image, x)
        check_convolve(image, x, border)
        for size in (3, 5, 7, -1):
            check_derivatives(image, x, size, border)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_scale(cpu, channels, interpolation):
    for image in pictures(channels):
        for size in [(1, 1), (3, 2), (150, 151), (256, 256), (200, 300), (224, 700), (601, 777)]:
            check_scale(image, cpu.tensor(image), size, interpolation)


@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_scale_of_other_dtypes(cpu, dtype, interpolation):
    image = noise((37, 53), dtype)
    for size in [(20, 31), (80, 77), (20, 77)]:
        check_scale(image, cpu.tensor(image), size, interpolation)


@pytest.mark.parametrize("value", [-32768, 32767])
def test_int16_stays_flat_at_the_ends_of_its_range(cpu, value):
    x = cpu.tensor(np.full((36, 54), value, np.int16))
    for size, interpolation in [((18, 27), "area"), ((6, 8), "area"), ((80, 77), "bilinear")]:
        assert_array_equal(ops.scale(x, size, interpolation).numpy(), value)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("norm", ["l1", "l2"])
@pytest.mark.parametrize(("aperture", "gain"), [(3, 1), (5, 12), (7, 160)])
def test_canny(cpu, channels, norm, aperture, gain):
    for image in pictures(channels):
        for low, high in [(50, 150), (0, 700), (99.9, 99.9), (0, 0), (10, 1e5)]:
            check_canny(image, cpu.tensor(image), low * gain, high * gain, aperture, norm)


def test_a_photo_on_every_backend(device):
    check_everything(device, pictures(1)[1])


@pytest.mark.parametrize(
    "target",
    [{"vector_bytes": 16}, {"vector_bytes": 32}, {"lockstep": 32, "bindings": 4}],
    ids=["128-bit", "256-bit", "gpu"],
)
def test_the_schedules_of_other_processors(cpu, target):
    with cpu.reopen(**target) as device:
        for image in [*pictures(1)[:2], *pictures(3)[:2], noise((2, 3))]:
            check_everything(device, image)


def test_scale_gives_the_same_integers_on_every_backend(cpu, device):
    for dtype, size, interpolation in [
        ("uint8", (71, 83), "bilinear"),
        ("uint8", (13, 19), "area"),
        ("int16", (13, 19), "area"),
    ]:
        image = noise((53, 67), dtype)
        here, there = (ops.scale(d.tensor(image), size, interpolation) for d in (cpu, device))
        assert_array_equal(here.numpy(), there.numpy())


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_network_input(cpu, dtype):
    photo = data.chelsea()
    resized = cv2.resize(photo, (224, 160), interpolation=cv2.INTER_AREA)
    expected = cv2.dnn.blobFromImage(resized, 2 / 255, mean=[127.5] * 3, swapRB=True)
    options = {"mean": [0.5] * 3, "std": [0.5] * 3, "order": "bgr", "dtype": dtype}
    result = ops.network_input(cpu.tensor(photo), (160, 224), crop=None, **options)
    assert result.dtype == dtype
    assert_allclose(result.numpy(), expected, atol=2 / 255 + 1e-3)


def test_a_photo_becomes_logits_in_one_program(cpu):
    photo, weights = data.coffee(), noise((8, 3, 3, 3), "float32") / 32768

    def network(x):
        return ops.conv2d(ops.network_input(ops.gaussian5x5(x), (200, 200)), weights)

    blurred = cv2.GaussianBlur(photo, (5, 5), 0)[:, 100:500]
    pixels = cv2.resize(blurred, (200, 200), interpolation=cv2.INTER_AREA) / 255
    batch = ((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1)[None]
    expected = ops.conv2d(cpu.tensor(batch, "float32"), weights).numpy()
    assert_allclose(devmem.compile(network, photo, device=cpu)(photo).numpy(), expected, atol=1e-4)


@pytest.mark.huge
@pytest.mark.parametrize("width", [7679, 7680])
@pytest.mark.parametrize("content", ["photo", "colour photo", "noise"])
def test_8k(device, content, width):
    photo = data.astronaut() if content == "colour photo" else data.camera()
    image = noise((4320, width)) if content == "noise" else cv2.resize(photo, (width, 4320))
    check_everything(device, image)
    if image.ndim == 2:
        x = device.tensor(image)
        check_convolve(image, x)
        check_derivatives(image, x, 7)
        mean = ops.scale(x, (1, 1), "area").numpy().item()  # OpenCV's sum overflows here
        assert abs(mean - image.mean()) < 0.6
    device.trim()


@pytest.mark.parametrize(
    "size", [(480, 641), pytest.param((4320, 7679), marks=pytest.mark.huge)], ids=["480p", "8k"]
)
def test_canny_on_a_spiral_that_fills_the_frame(device, size):
    image = imaging.spiral(*size)
    assert cv2.Canny(image, 20, 200).mean() > 255 / 4
    assert not cv2.Canny(imaging.spiral(*size, seeded=False), 20, 200).any()
    check_canny(image, device.tensor(image), 20, 200)
