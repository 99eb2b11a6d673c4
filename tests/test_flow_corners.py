"""Functions whose later traces differ from their first, against their eager results."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

import devmem
import devmem_shaders as kl
from devmem import Spec, ops
from devmem.errors import Unsupported
from devmem.runtime.flow_runner import FlowRunner
from devmem.runtime.trees import map_tensors

X = np.arange(4, dtype=np.float32)


@devmem.kernel
def bump(total: kl.Buffer) -> None:
    total[0] = total[0] + 1


def repeated(n, body, x):
    return ops.while_loop(lambda left, _: left > 0, lambda left, y: (left - 1, body(y)), n, x)[1]


def writes_through_a_view(x, n):
    y = x * 2
    view, k = y.reshape(2, 2), ops.item(n)
    bump(view, grid=1)
    start, corner = y[:k], ops.item(ops.cast(view[0, 0], "int32"))
    bump(y, grid=1)
    return view + corner, start, view, y


def writes_to_what_a_branch_passed_on(x, n):
    bump(ops.cond(n > 1, lambda: x, lambda: x + 1), grid=1)
    return x * 10 if ops.item(n) % 2 else x + 0


def writes_to_rows(x, n):
    return ops.scan(lambda state, row: (bump(row, grid=1) or state, row), n, x.reshape(2, 2))


def writes_only_at_other_sizes(x, n):
    k = ops.item(n)
    y = ops.cond(n > 0, lambda: (k < 3 and bump(x, grid=1)) or x + 0, lambda: x + 0)
    return y + x if ops.item(ops.cast(y[0], "int32")) == 0 else y - x


def writes_to_a_mask_between_its_uses(x, n):
    flags = ops.cast(x > ops.cast(n, "float32"), "int32")
    before = ops.nonzero(flags)
    bump(flags, grid=1)
    return before, ops.nonzero(flags), ops.nonzero(flags)


def reads_small_tensors_around_a_write(x, n):
    parts, y = [n + k for k in range(5)], x + 0
    first = sum(map(ops.item, parts))
    bump(y, grid=1)
    return first, sum(map(ops.item, parts[:4])), y


def gives_one_tensor_twice(x, n):
    y = x[: ops.item(n)]
    return y, y, x, {"length": y.shape[0]}, None


def gives_other_numbers_at_other_sizes(x, n):
    k = ops.item(n)
    y, factor = ops.cond(n > 0, lambda: (x, 1 if k > 2 else 5), lambda: (x, 1))
    return y * factor


def gives_another_rank_where_guesses_fail(x, n):
    k = ops.item(n)
    return ops.cond(n > 2, lambda: x, lambda: x[:k][None] if k < 3 else x.reshape(3, 3))


def reaches_through_an_object(x, n):
    holder = SimpleNamespace(y=x * 2)
    return repeated(n, lambda y: y + holder.y, x)


def changes_its_states_rank(x, n):
    return repeated(n, lambda y: y[None], x)


def doubles_its_state(x, n):
    return repeated(n, lambda y: ops.concat([y, y]), x)


def goes_on_while_its_state_is_short(x, n):
    return ops.while_loop(lambda y: y.shape[0] < 9, lambda y: ops.concat([y, x]), x[: ops.item(n)])


def goes_on_until_minus_zero(x, n):
    return ops.while_loop(lambda y: -y, lambda y: y - 1, ops.cast(n, "float32"))


def uses_up_its_state(x, n):
    rows = ops.arange(ops.item(n), device=x.device)
    return ops.scan(lambda rest, _: (rest[1:], ops.sum(rest)), x, rows)


@pytest.mark.parametrize(
    "function",
    [
        writes_through_a_view,
        writes_to_what_a_branch_passed_on,
        writes_to_rows,
        writes_only_at_other_sizes,
        writes_to_a_mask_between_its_uses,
        reads_small_tensors_around_a_write,
        gives_one_tensor_twice,
        gives_other_numbers_at_other_sizes,
        gives_another_rank_where_guesses_fail,
        reaches_through_an_object,
        changes_its_states_rank,
        doubles_its_state,
        goes_on_while_its_state_is_short,
        goes_on_until_minus_zero,
        uses_up_its_state,
    ],
)
def test_a_program_does_what_its_function_does(cpu, function):
    program = devmem.compile(function, X, Spec((), "int64"), device=cpu)
    for n in (2, 0, 3, 1, 5, 2):
        outcomes = []
        for each in (program, function):
            results = each(x := cpu.tensor(X), cpu.tensor(np.array(n)))
            outcomes.append(map_tensors(lambda y: y.numpy(), [results, x]))
        np.testing.assert_equal(*outcomes)


def test_results_share_no_memory(cpu):
    def function(x, n):
        y = ops.cond(n > 0, lambda: x, lambda: -x)
        return y, y

    program, x = devmem.compile(function, X, Spec((), "int64"), device=cpu), cpu.tensor(X)
    first, second = program(x, np.array(1))
    bump(first, grid=1)
    np.testing.assert_equal([second.numpy(), x.numpy()], [X, X])


def test_a_write_that_a_branch_would_lose_is_refused(cpu):
    def function(x):
        view = x.reshape(2, 2)
        ops.cond(x[0] > 0, lambda: bump(view, grid=1), lambda: None)

    with pytest.raises(Unsupported, match="Reshape the tensor inside"):
        devmem.compile(function, X, device=cpu)


def scaled_by_mode(x, mode, y):
    doubled = x * 2
    chosen = ops.cond(ops.item(mode) - 1, lambda: doubled + y, lambda: doubled - y)
    return {"total": ops.sum(chosen), "mode": ops.item(mode), "chosen": chosen}


def reads_data_in_one_mode(x, mode, y):
    return ops.cond(ops.item(mode) - 1, lambda: x[y > 1], lambda: x * y)


def passes_an_input_on(x, mode, y):
    return ops.cond(ops.item(mode) - 1, lambda: x, lambda: y + 1), x * y


def computes_its_condition(x, mode, y):
    return ops.cond(mode * 3 % 2 == 1, lambda: x + y, lambda: x * y)[: ops.item(mode + 2)]


def has_a_trace_for_each_mode(x, mode, y):
    z = x + y
    return (z[None] if ops.item(mode) == 1 else z * x), z


@pytest.mark.parametrize(
    "function",
    [
        scaled_by_mode,
        reads_data_in_one_mode,
        passes_an_input_on,
        computes_its_condition,
        has_a_trace_for_each_mode,
    ],
)
@pytest.mark.parametrize("length", [4, 100])
def test_runs_that_arrays_decide_follow_their_inputs(cpu, function, length):
    """The first calls, of which one is recorded, have one array in two places."""
    a, mode = np.arange(length, dtype=np.float32), np.array(0)
    program = devmem.compile(function, a, mode, a, device=cpu)
    for call, number in enumerate([1] * 8 + [0] * 3 + [1, 0, 2] * 3):
        x, y = (a, a) if call < 6 else (a + call, np.roll(a, call))
        mode[...] = number
        given = cpu.tensor(x) if call % 7 == 6 else x, cpu.tensor(mode) if call > 17 else mode, y
        outcomes = program(*given), function(*map(cpu.tensor, (x, mode, y)))
        np.testing.assert_equal(*map_tensors(lambda z: z.numpy(), outcomes))


def test_a_known_path_is_not_decided_again(cpu, monkeypatch):
    program = devmem.compile(computes_its_condition, X, Spec((), "int64"), X, device=cpu)
    for mode in (0, 1) * 4:
        program(X, np.array(mode), X)
    monkeypatch.delattr(FlowRunner, "run")
    for mode, expected in (0, (X * -X)[:2]), (1, np.zeros(3)):
        np.testing.assert_equal(program(X, np.array(mode), -X).numpy(), expected)


def test_the_log_gives_the_shapes_and_the_failed_condition(cpu, caplog):
    def function(x, n):
        y = x * 2 if ops.item(n) > 2 else x
        return ops.cond(y[0] > 0, lambda: y + 1, lambda: y - 1)

    program = devmem.compile(function, X, Spec((), "int64"), device=cpu)
    with caplog.at_level("INFO", "devmem"):
        program(X, np.array(3))
        assert not caplog.messages
        program(X + 1, np.array(3))
        assert "no earlier run has reached it" in caplog.messages[0]
        program(X, np.array(-8))
    assert re.search(r"\(4,\).* requires that the size read .* has read \[-8", caplog.messages[1])
