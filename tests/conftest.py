"""Fixtures that run a test on each backend found.

`--backend NAME` narrows the backends. `DEVMEM_REQUIRE=cpu,vulkan` fails the run when one of those
is missing, so that a lost driver cannot pass as a shorter run.

Vulkan runs under the Khronos validation layer where that is installed (`CI=true` requires it), in
child processes too, and any message fails the test that caused it.
"""

import functools
import logging.handlers
import os
import tempfile
import warnings

import pytest

import devmem


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        default=[],
        metavar="NAME",
        help="use only this backend for the `device` fixture (repeatable)",
    )
    parser.addoption(
        "--full",
        action="store_true",
        help="run tests marked `long` on every backend, and those marked `longest` too",
    )
    parser.addoption(
        "--thorough",
        action="store_true",
        help="run only the tests marked `thorough`, which otherwise need --full",
    )
    parser.addoption(
        "--seeded-weights",
        action="store_true",
        help="give the networks seeded random weights instead of downloading the real ones",
    )
    parser.addoption("--huge", action="store_true", help="also run the slow tests on huge inputs")


@functools.cache
def backends_found():
    return list(dict.fromkeys(device.backend for device in devmem.devices()))


def pytest_sessionstart(session):
    required = os.environ.get("DEVMEM_REQUIRE", "").replace(",", " ").split()
    problems = []
    for backend in dict.fromkeys(required + session.config.getoption("backend")):
        try:
            devmem.device(backend)
        except devmem.Error as error:
            problems.append(f"The required backend {backend!r} is missing. {error}")
    if problems:
        raise pytest.UsageError(*problems)


def pytest_report_header(config):
    if chosen := config.getoption("backend"):
        return f"backends: {', '.join(chosen)}"
    missing = [f"not tested: {name}: {remedy}" for name, remedy in devmem.unavailable().items()]
    return [f"backends: {', '.join(backends_found())}", *missing]


def pytest_report_teststatus(report):
    """Kernels that only went through a compiler are counted apart from what passed."""
    if (
        report.when == "call"
        and report.passed
        and ("outcome", "compiled") in report.user_properties
    ):
        return "compiled", "c", "COMPILED"
    return None


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if item.get_closest_marker("huge"):
            return config.getoption("huge")
        if config.getoption("full"):
            return True
        marks = {mark.name for mark in item.iter_markers()}
        elsewhere = marks & {"long", "thorough_off_cpu"} and item.callspec.params["device"] != "cpu"
        if "longest" in marks or ("long" in marks and elsewhere):
            return False
        return bool("thorough" in marks or elsewhere) == config.getoption("thorough")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        backends = metafunc.config.getoption("backend") or backends_found()
        metafunc.parametrize("device", backends, indirect=True, scope="function")


@pytest.fixture(scope="session")
def cpu():
    return devmem.device("cpu")


@pytest.fixture
def device(request):
    """The first device of each backend."""
    return devmem.device(request.param)


@pytest.fixture
def compiles(caplog):
    """A list that gains a record for each compile during a call."""
    logger, handler = logging.getLogger("devmem"), logging.handlers.BufferingHandler(1 << 20)
    caplog.set_level(logging.INFO, "devmem")
    logger.addHandler(handler)
    yield handler.buffer
    logger.removeHandler(handler)


@functools.cache
def validation_log():
    """The open file that receives the layer's messages, or None without the layer."""
    try:
        import vulkan
    except (ImportError, OSError):
        return None
    layers = {layer.layerName for layer in vulkan.vkEnumerateInstanceLayerProperties()}
    # The layer's own memory grows over a long soak, and would hide ours.
    if "VK_LAYER_KHRONOS_validation" not in layers or os.environ.get("DEVMEM_SOAK"):
        return None
    # On Windows, nobody else could open a file that is deleted when it closes.
    return tempfile.NamedTemporaryFile(
        "r", encoding="utf-8", prefix="devmem-validation-", delete=False
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "huge: too slow for every run; needs --huge")
    if log := validation_log():
        os.environ["DEVMEM_VULKAN_VALIDATION"] = log.name
        config.add_cleanup(functools.partial(os.unlink, log.name))
        config.add_cleanup(log.close)
    elif os.environ.get("CI") == "true" and "vulkan" in backends_found():
        raise pytest.UsageError("CI needs the Vulkan validation layer (vulkan-validationlayers).")


@pytest.fixture(autouse=True)
def validation_messages():
    """A function that takes the messages so far. Any that are left fail the test."""
    log = validation_log()
    yield log and log.read
    if log and (messages := log.read()):
        pytest.fail(f"The Vulkan validation layer reported:\n{messages[:4000]}", pytrace=False)


@pytest.fixture(scope="session")
def pretrained(request):
    """Give the ONNX file of a network by name. Without network access: skip, but fail in CI."""
    from devmem.demo import networks

    def fetch(name):
        if request.config.getoption("seeded_weights"):
            pytest.skip("needs the real weights, and --seeded-weights was given")
        try:
            networks.labels()
            return networks.model_path(name)
        except networks.DownloadFailed as error:
            if os.environ.get("CI") == "true":
                raise
            pytest.skip(str(error))

    return fetch


@pytest.fixture(scope="session")
def network(request, pretrained):
    """As `pretrained`, for tests that any weights can serve. Seeded ones stand in, and warn."""
    from devmem.demo import networks

    @functools.cache
    def fetch(name):
        if not request.config.getoption("seeded_weights"):
            try:
                return pretrained(name)
            except pytest.skip.Exception as reason:
                warnings.warn(f"{name} has seeded weights instead. {reason}", stacklevel=1)
        return networks.model_path(name, seeded=True)

    return fetch
