"""Python that is easy to trace wrongly keeps its meaning."""

import numpy as np
import pytest

import devmem
import devmem_shaders as kl


def run(device, function, data, *arguments, dtype="int32"):
    x = device.tensor(np.array(data, dtype))
    devmem.kernel(function)(x, *arguments, grid=1)
    return x.numpy().tolist()


def test_a_numpy_scalar_is_subtracted_without_wrapping(cpu):
    def subtract(x):
        x[0] -= np.uint8(3)
        x[1] -= np.int8(-128)

    assert run(cpu, subtract, [10, 10]) == [7, 138]


def test_constants_that_python_holds_equal_get_their_own_builds(cpu):
    @devmem.kernel
    def reciprocal(x, number):
        x[0] = x[0] / number

    for zero, expected in ((np.float32(0.0), np.inf), (np.float32(-0.0), -np.inf)):
        x = cpu.tensor([1.0])
        reciprocal(x, zero, grid=1)
        assert x.numpy()[0] == expected


@pytest.mark.parametrize(
    "derive",
    [
        abs,
        lambda v: v.cast(kl.u32),
        lambda v: v.bitcast(kl.u32),
        lambda v: kl.convert(v, kl.u32),
        lambda v: kl.select(True, v, 0),
    ],
)
def test_what_is_derived_from_a_variable_does_not_follow_it(cpu, derive):
    def update(x):
        variable = kl.variable(x[0])
        earlier = derive(variable)
        variable += 1
        x[0], x[1] = variable, earlier

    assert run(cpu, update, [5, 0], dtype="uint32") == [6, 5]


def test_names_may_be_reused_in_traced_blocks(cpu):
    def reuse(x):
        total, item = kl.variable(0), x[0]
        for i in kl.loop(3):
            item = x[i]
            with kl.when(item > 1):
                for k in range(5):
                    if k == 2:
                        break
                    item = item + k
                total += item
        item = total * 2
        x[0] = item

    assert run(cpu, reuse, [1, 2, 3]) == [14, 2, 3]


def test_an_index_computed_from_data_may_wrap(device):
    def look_up(x):
        place = x[0] + 1
        in_order = place > x[0]
        x[1] = x.load(place, when=in_order & (x[0] < 2))
        x[2] = in_order.cast(kl.i32)

    assert run(device, look_up, [2**31 - 1, 9, 9]) == [2**31 - 1, 0, 0]
