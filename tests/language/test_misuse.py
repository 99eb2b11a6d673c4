"""A kernel that breaks a rule gets an error that says which, and on which line."""

import inspect
import math

import numpy as np
import pytest

import devmem
import devmem_shaders as kl
from devmem import errors

MISUSES = []


def misuse(message, **launch):
    """The error must say `message`, and point to the line marked "here" if there is one."""

    def register(function):
        MISUSES.append(pytest.param(function, message, launch, id=function.__name__))
        return function

    return register


@misuse("`when` or `select`")
def python_if(x):
    if x[0] > 0:  # here
        x[0] = 0


@misuse("`minimum` and `maximum`")
def python_max(x):
    x[0] = max(x[0], x[1])  # here


@misuse("`else` of this `loop`")
def else_after_break(x):
    for i in kl.loop(4):  # here
        with kl.when(i > 0):
            kl.break_if(x[i] == 2)
    else:
        x[0] = 9


@misuse("use `loop`")
def python_range(x):
    for i in range(x.shape[0]):  # here
        x[i] = 0


@misuse("cannot be iterated")
def python_iteration(x):
    x[0] = sum(x)  # here


@misuse("not a Python number")
def python_math(x):
    x[0] = math.sqrt(x[0])  # here


@misuse("Multiply")
def power(x):
    x[0] = x[0] ** 2  # here


@misuse("Expected i32, but got f32")
def mixed_types(x):
    x[0] = x[0] + x[1].cast(kl.f32)  # here


@misuse("0.5 is not a value of i32")
def fraction_for_an_integer(x):
    x[0] *= 0.5  # here


@misuse("2 indices were given for 1 axes")
def too_many_indices(x):
    x[0, 0] = 1  # here


@misuse("do not count from the end")
def negative_index(x):
    x[-1] = 1  # here


@misuse("Carry it out in a `variable`")
def value_outside_its_loop(x):
    for i in kl.loop(4):
        last = x[i]
    x[0] = last  # here


@misuse("`total` is assigned in this `loop`")
def assignment_carried_round_a_loop(x):
    total = kl.variable(0)
    for i in kl.loop(4):  # here
        total = total + x[i]
        x[i] = total


@misuse("`count` is assigned in this `loop`")
def python_counter(x):
    count = 0
    for _ in kl.loop(4):  # here
        count += 1
    x[0] = count


@misuse("`sign` is assigned in this `when`")
def assignment_in_a_branch(x):
    sign = 1
    with kl.when(x[0] < 0):  # here
        sign = -1
    x[0] = sign


@misuse("The `return` in this `when`")
def early_return(x):
    with kl.when(kl.index() > 2):  # here
        return
    x[0] = 1


@misuse("The `continue` in this `when`")
def early_continue(x):
    for i in kl.loop(4):
        with kl.when(i == 2):  # here
            continue
        x[i] = 1


@misuse("Use `break_if`")
def python_break(x):
    for i in kl.loop(4):
        x[i] = 1
        break


@misuse("returns nothing")
def returned_value(x):
    return x[0]


@misuse("needs a workgroup")
def barrier_without_a_group(x):
    kl.barrier()  # here


@misuse("every member must arrive", group=4)
def divergent_barrier(x):
    with kl.when(kl.member() < 2):
        kl.barrier()


@misuse("bytes of arrays in all", group=1024)
def arrays_beyond_the_stack(x):
    own = kl.private_array(kl.i32, 1 << 16)
    own[x[0]] = 1
    x[1] = own[x[2]]


@pytest.mark.parametrize(("function", "message", "launch"), MISUSES)
def test_misuse_is_named_and_changes_nothing(cpu, function, message, launch):
    x = cpu.tensor(np.arange(4, dtype=np.int32))
    with pytest.raises(errors.KernelError) as caught:
        devmem.kernel(function)(x, grid=1, **launch)
    assert message in str(caught.value)
    assert function.__name__ in str(caught.value)
    lines, first = inspect.getsourcelines(function)
    for number, line in enumerate(lines, first):
        if line.endswith("# here\n"):
            assert str(caught.value).startswith(f"{__file__}:{number},")
    assert x.numpy().tolist() == [0, 1, 2, 3]


@devmem.kernel
def shift(x, distance: kl.Int):
    x[kl.index() + distance] = 7


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: shift(x, grid=4), errors.KernelError, "distance"),
        (lambda x: shift(x, 0.5, grid=4), errors.KernelError, "0.5 is not a value of i32"),
        (lambda x: shift(x, 2**31, grid=4), errors.KernelError, "not a value of i32"),
        (lambda x: shift(x.numpy(), 0, grid=4), errors.DtypeError, "takes tensors"),
        (lambda x: shift(x, 0, grid=-1), errors.ShapeError, "negative"),
        (lambda x: shift(x, 0, grid=(2, 2)), errors.KernelError, "Use `position`"),
        (lambda x: shift(x, 0, grid=4, group=0), errors.InvalidArgument, "positive"),
        (lambda x: shift(x, 0, grid=5), errors.OutOfRange, "element 4 of"),
        (lambda x: shift(x, -1, grid=4), errors.OutOfRange, "element -1 of"),
        (
            lambda x: devmem.compile(lambda: shift(x, 0, grid=4), device=x.device),
            errors.InvalidArgument,
            "constant",
        ),
        (lambda x: devmem.kernel(print), errors.KernelError, "Python function"),
        (lambda x: kl.index(), errors.KernelError, "only inside a kernel"),
    ],
)
def test_bad_calls_are_refused(cpu, call, error, message):
    x = cpu.tensor(np.zeros(4, np.int32))
    with pytest.raises(error, match=message):
        call(x)
    assert not x.numpy().any()
