"""Uses an installed devmem, and each extra that is named. `.ci/packaging` runs this."""

import importlib.resources
import importlib.util
import pickle
import sys
import uuid
import warnings
from pathlib import Path

import numpy as np

import devmem
from devmem import ops

RAMP = np.tile(np.arange(64, dtype=np.uint8), (48, 1))
ODD_ALIGNMENTS = [devmem.Buffer(0, 1, 1, alignment) for alignment in (2, 2, 3)]
"""They need 4 bytes, at 0, 2 and 3. Only the search can prove that 3 are too few."""


def blur(backend):
    """A symmetric filter leaves a ramp as it is, away from the borders."""
    program = devmem.compile(ops.gaussian5x5, RAMP, device=backend)
    assert np.array_equal(program(RAMP).numpy()[:, 2:-2], RAMP[:, 2:-2])
    return program


def plain():
    assert set(devmem.unavailable()) == {"cuda", "gles", "opencl", "vulkan"}
    for module in ("onnx", "dask"):
        try:
            getattr(devmem, module)
        except devmem.Error:
            continue
        raise AssertionError(f"{module} is installed without its extra")
    for package in ("", "_shaders", "_conformance", *(f"_{name}" for name in devmem.backends())):
        assert importlib.resources.files(f"devmem{package}").joinpath("py.typed").is_file()
    program = pickle.loads(pickle.dumps(blur("cpu")))
    program.memory_map().save("map.html")
    assert devmem.plan([devmem.Buffer(0, 2, 64), devmem.Buffer(1, 3, 64)]).size == 128
    assert not importlib.util.find_spec("numba")
    with warnings.catch_warnings(record=True) as caught:
        assert not devmem.plan(ODD_ALIGNMENTS).optimal
    assert "`search` extra" in str(caught[0].message)


def save():
    blur("cpu").save("blur.devmem")
    np.save("ramp.npy", RAMP)


def load():
    assert not importlib.util.find_spec("llvmlite")
    assert np.array_equal(devmem.load("blur.devmem")(RAMP).numpy()[:, 2:-2], RAMP[:, 2:-2])
    try:
        ops.gaussian5x5(devmem.device("cpu").tensor(RAMP))
    except devmem.errors.Unsupported as error:
        assert "pip install llvmlite" in str(error)
    else:
        raise AssertionError("A kernel was built without LLVM.")


def search():
    plan = devmem.plan(ODD_ALIGNMENTS, time_limit=60)
    assert (plan.size, plan.optimal) == (4, True)


def onnx():
    import onnx.parser

    text = '<ir_version: 8, opset_import: ["": 17]> f (float[2] x) => (float[2] y) { y = Relu(x) }'
    model = devmem.onnx.load(onnx.parser.parse_model(text), device="cpu")
    assert model([-1.0, 2.0]).numpy().tolist() == [0, 2]


def dask():
    import dask.array as da
    import distributed  # noqa: F401

    tiled = devmem.dask.map_tiles(blur("cpu"), da.from_array(RAMP, 32))
    assert np.array_equal(tiled.compute()[:, 2:-2], RAMP[:, 2:-2])


def demo():
    """All but the download of the weights, which `make demo` covers."""
    import huggingface_hub  # noqa: F401
    import safetensors.numpy  # noqa: F401

    from devmem.demo import photos, tour  # noqa: F401

    assert photos.preprocess(photos.sample("chelsea")).shape == (1, 3, 224, 224)


def cuda():
    """Without a GPU, this goes as far as NVRTC."""
    from devmem_cuda.compiler import Compiler

    assert Compiler(90).build([f"__global__ void empty() {{}} // {uuid.uuid4()}"])
    if "cuda" not in devmem.unavailable():
        blur("cuda")


CHECKS = {
    **{backend: lambda backend=backend: blur(backend) for backend in ("opencl", "vulkan", "gles")},
    "onnx": onnx,
    "dask": dask,
    "search": search,
    "demo": demo,
}

if __name__ == "__main__":
    assert Path(devmem.__file__).is_relative_to(sys.prefix), devmem.__file__
    match sys.argv[1:]:
        case []:
            plain()
        case ["cuda" | "cuda12"]:
            cuda()
        case ["save"]:
            save()
        case ["load"]:
            load()
        case ["all"]:
            for check in CHECKS.values():
                check()
        case [extra]:
            CHECKS[extra]()
