"""Descriptors, selection, roles and ids. The converters have conformance cases."""

from dataclasses import replace

import numpy as np
import pytest

import devmem
from devmem import Spec, errors
from devmem.memory.storage import STORAGE_TYPES, TensorTable, describe
from devmem.vendor import Limits

SPEC = Spec((2, 3, 5, 13))
EXACT = Limits(
    memory=1 << 20,
    max_allocation=2 * 3 * 5 * 16 * 4,
    max_binding=1 << 20,
    binding_alignment=64,
    image_dtypes=("float32",),
    max_texture_3d=(10, 3, 4),
    max_texture_2d=(10, 12),
    max_texture_layers=4,
    max_image_buffer=120,
)
"""SPEC meets each of these limits exactly."""
DATA = np.random.default_rng(0).standard_normal((2, 3, 5, 7), np.float32)


@pytest.mark.parametrize(
    ("shape", "bhwc", "layout"),
    [
        ((), (1, 1, 1, 1), "HWC"),
        ((2,), (2, 1, 1, 1), "BHWC"),
        ((2, 3), (2, 1, 1, 3), "BHWC"),
        ((1, 3, 4), (1, 1, 3, 4), "HWC"),
        ((2, 3, 4, 5), (2, 3, 4, 5), "BHWC"),
    ],
)
def test_each_rank_has_its_bhwc_shape(shape, bhwc, layout):
    found = describe(Spec(shape), EXACT, "buffer")
    assert (found.shape, found.bhwc, found.layout) == (shape, bhwc, layout)


def test_the_preferred_type_applies_at_its_limits():
    found = [describe(SPEC, EXACT, storage) for storage in STORAGE_TYPES]
    assert [(x.storage, x.image and x.image.extent) for x in found] == [
        ("texture_3d", (10, 3, 4)),
        ("texture_2d", (10, 12, 1)),
        ("texture_array", (10, 3, 4)),
        ("image_buffer", (120, 1, 1)),
        ("buffer", None),
    ]


@pytest.mark.parametrize(
    ("preferred", "narrower", "selected"),
    [
        ("texture_3d", {"max_texture_3d": (9, 3, 4)}, "texture_2d"),
        ("texture_3d", {"max_texture_3d": (10, 2, 4)}, "texture_2d"),
        ("texture_3d", {"max_texture_3d": (10, 3, 3)}, "texture_2d"),
        ("texture_2d", {"max_texture_2d": (10, 11)}, "texture_array"),
        ("texture_2d", {"max_texture_2d": (10, 3)}, "texture_array"),
        ("texture_2d", {"max_texture_2d": (9, 12)}, "image_buffer"),
        ("texture_array", {"max_texture_2d": (10, 2)}, "image_buffer"),
        ("texture_array", {"max_texture_layers": 3}, "image_buffer"),
        ("image_buffer", {"max_image_buffer": 119}, "buffer"),
        ("texture_3d", {"image_dtypes": ("float16",)}, "buffer"),
    ],
)
def test_selection_falls_back_just_past_each_limit(preferred, narrower, selected):
    assert describe(SPEC, replace(EXACT, **narrower), preferred).storage == selected


@pytest.mark.parametrize("storage", STORAGE_TYPES)
def test_selection_raises_if_nothing_fits(storage):
    with pytest.raises(errors.AllocationTooLarge, match=r"No storage type.*1,919 bytes"):
        describe(SPEC, replace(EXACT, max_allocation=1919), storage)


@pytest.mark.parametrize("precision", ["f32", "f16", "mixed"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "uint8", "bool"])
def test_precision_changes_only_how_f32_is_stored(precision, dtype):
    found = describe(Spec(3, dtype), EXACT, "buffer", precision)
    halved = dtype == "float32" and precision != "f32"
    assert (found.dtype, found.stored_dtype) == (dtype, "float16" if halved else dtype)


def test_rank_five_is_refused_or_stays_dense(cpu):
    data = DATA[None]
    with pytest.raises(errors.ShapeError, match="rank is above 4"):
        cpu.tensor(data, storage="buffer")
    halved = cpu.tensor(data, precision="f16")
    assert halved.descriptor.nbytes == data.nbytes // 2
    np.testing.assert_array_equal(halved, data.astype("float16").astype("float32"), strict=True)


def test_nothing_is_converted_on_writing(cpu):
    x = cpu.tensor(DATA, storage="buffer")
    with pytest.raises(errors.DtypeError, match="int32"):
        x.write(DATA.astype(np.int32))
    with pytest.raises(errors.ShapeError):
        x.write(DATA[:1])
    np.testing.assert_array_equal(x, DATA)


def test_the_host_reaches_a_stored_tensor_through_a_map(cpu):
    x = cpu.tensor(cpu.tensor(DATA), storage="buffer")
    with pytest.raises(errors.Unsupported, match="dense"):
        x.numpy(copy=False)
    with x.map() as host:
        host *= 2
    np.testing.assert_array_equal(x.reshape(-1), 2 * DATA.ravel())


@pytest.mark.parametrize("form", [{"storage": "texture"}, {"storage": 3}, {"precision": "f64"}])
def test_unknown_names_are_refused(cpu, form):
    for make in (lambda: cpu.empty(3, **form), lambda: TensorTable(cpu, **form)):
        with pytest.raises(errors.InvalidArgument, match="must be"):
            make()


def test_a_compiled_function_cannot_make_a_stored_tensor(cpu):
    with pytest.raises(errors.Unsupported, match="outside it"):
        devmem.compile(lambda x: cpu.tensor(x, storage="buffer"), DATA, device=cpu)


def test_guards_see_through_the_converters(device):
    with device.reopen(guarded=True) as guarded:
        x = guarded.empty(DATA.shape, storage="texture_2d")
        with pytest.raises(errors.UnwrittenRead):
            x.numpy()
        x.write(DATA)
        np.testing.assert_array_equal(x, DATA)
        x.free()


@pytest.mark.parametrize("storage", [None, "texture_2d"])
def test_roles_decide_memory_and_converters(cpu, storage):
    with cpu.reopen() as device:
        table, spec = TensorTable(device, storage=storage), Spec(DATA.shape)
        table.declare(0, spec, "delete")
        assert device.stats().reserved == 0
        for id, role in enumerate(["input", "valid", "output"], 1):
            table.declare(id, spec, role)
        table.write(1, DATA)
        table[2] = table[1] + table[1]
        table[3] = table[2] + table[1]
        np.testing.assert_array_equal(table.read(3), 3 * DATA)
        for access in (table.__getitem__, table.read, lambda id: table.write(id, DATA)):
            with pytest.raises(errors.InvalidState, match="optimised away"):
                access(0)
        for id in (1, 2):
            with pytest.raises(errors.InvalidState, match="only an output"):
                table.read(id)
            with pytest.raises(errors.InvalidState, match="only an input"):
                table.write(id + 1, DATA)


def test_temporary_ids_never_collide_with_the_graphs(cpu):
    table, temporaries = TensorTable(cpu), []
    for id in range(50):  # each of the graph's ids is declared after more temporaries
        temporaries += table.temporary(SPEC), table.temporary(SPEC)
        table.declare(id, SPEC, "input")
    assert len({*temporaries, *range(50)}) == 150
    assert {table.role(id) for id in temporaries} == {"valid"}
    for taken in (7, temporaries[0], min(temporaries) - 1):
        with pytest.raises(errors.InvalidArgument):
            table.declare(taken, SPEC)
