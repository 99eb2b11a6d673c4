"""Sequences and optionals in branches and loops, in the forms that exporters give them."""

import logging
import os

import numpy as np
import onnx
import onnx_flow_recipes as recipes
import pytest
from onnx_support import normal, parse, reference

import devmem
from devmem.errors import DtypeError, InvalidModel, OutOfRange, ShapeError, Unsupported
from devmem.runtime.trees import map_tensors

CONSTANTS = {"zero": 0, "one": 1, "three": 3, "last": -1, "yes": True, "half": np.float32(0.5)}
CONSTANTS |= {"first": [0], "w": normal(4, 4) / 2, "nil": np.float32(0)}
START = """(float[t, b, 4] x) => (y) {
    shape = Shape (x)
    count = Gather (shape, zero)
    none = SequenceEmpty ()
    head = ReduceSum <keepdims = 0> (x, first)
"""
LOOPS = {
    "stacked": """
        h, all = Loop (count, yes, head, none) <body = g (int64 i, bool c, old, seq(float[]) s)
            => (bool d, new, seq(float[]) r) {
            row = Gather (x, i)
            product = MatMul (old, w)
            sum = Add (product, row)
            new = Tanh (sum)
            r = SequenceInsert (s, new)
            d = Identity (yes)
        }>
        stacked = ConcatFromSequence <axis = 0, new_axis = 1> (all)
        y = Add (stacked, x)
    """,
    "unbound": """
        rows = SplitToSequence <keepdims = 0> (x, one)
        length = SequenceLength (rows)
        all = Loop (length, yes, none) <body = g (int64 i, bool c, seq(float[]) s)
            => (bool d, seq(float[]) r) {
            row = SequenceAt (rows, i)
            product = MatMul (row, w)
            r = SequenceInsert (s, product, zero)
            d = Identity (c)
        }>
        y = ConcatFromSequence <axis = -1, new_axis = 1> (all)
    """,
    "ragged under a branch": """
        turned = Transpose (head)
        start = SequenceConstruct (turned)
        all = Loop (count, yes, start) <body = g (int64 i, bool c, seq(float[]) s)
            => (bool d, seq(float[]) r) {
            row = Gather (x, i)
            column = Gather <axis = 1> (row, zero)
            mask = Greater (column, nil)
            total = ReduceSum <keepdims = 0> (row)
            wanted = Greater (total, nil)
            r = If (wanted) <then_branch = a () => (seq(float[]) longer) {
                kept = Compress <axis = 0> (row, mask)
                piece = Transpose (kept)
                longer = SequenceInsert (s, piece)
            }, else_branch = b () => (seq(float[]) same) { same = Identity (s) }>
            d = Identity (c)
        }>
        y = ConcatFromSequence <axis = 1> (all)
    """,
    "nested over chunks": """
        chunks = SplitToSequence (x, three)
        length = SequenceLength (chunks)
        width = Gather (shape, one)
        all = Loop (length, yes, none) <body = g (int64 i, bool c, seq(float[]) s)
            => (bool d, seq(float[]) r) {
            chunk = SequenceAt (chunks, i)
            r = Loop (width, yes, s) <body = h (int64 j, bool e, seq(float[]) u)
                => (bool f, seq(float[]) v) {
                part = Gather <axis = 1> (chunk, j)
                v = SequenceInsert (u, part)
                f = Identity (e)
            }>
            d = Identity (c)
        }>
        y = ConcatFromSequence <axis = 0> (all)
    """,
    "decoding from the last": """
        start = SequenceConstruct (head)
        budget = Cast <to = 1> (count)
        spent, all = Loop ("", yes, nil, start) <body = g (int64 i, bool c, float old,
            seq(float[]) s) => (bool d, float new, seq(float[]) r) {
            previous = SequenceAt (s, last)
            product = MatMul (previous, w)
            token = Sigmoid (product)
            mean = ReduceMean <keepdims = 0> (token)
            new = Add (old, mean)
            r = SequenceInsert (s, token)
            d = Less (new, budget)
        }>
        later = SequenceErase (all, zero)
        y = ConcatFromSequence <axis = 0> (later)
    """,
    "an optional state": """
        missing = Optional <type = float[b, 4]> ()
        h = Loop (count, yes, missing) <body = g (int64 i, bool c, optional(float[b, 4]) old)
            => (bool d, optional(float[b, 4]) new) {
            row = Gather (x, i)
            present = OptionalHasElement (old)
            value = If (present) <then_branch = a () => (float[] sum) {
                state = OptionalGetElement (old)
                halved = Mul (state, half)
                sum = Add (halved, row)
            }, else_branch = b () => (float[] same) { same = Identity (row) }>
            new = Optional (value)
            d = Identity (c)
        }>
        y = OptionalGetElement (h)
    """,
    "a shape that is read in the body": """
        rows = SplitToSequence (x)
        all = Loop (count, yes, none) <body = g (int64 i, bool c, seq(float[]) s)
            => (bool d, seq(float[]) r) {
            row = SequenceAt (rows, i)
            top = ReduceMax <keepdims = 0> (row)
            whole = Cast <to = 7> (top)
            size = Abs (whole)
            repeats = Unsqueeze (size, first)
            ones = Constant <value_ints = [1, 1]> ()
            target = Concat <axis = 0> (repeats, ones)
            piece = Expand (row, target)
            r = SequenceInsert (s, piece)
            d = Identity (c)
        }>
        y = ConcatFromSequence <axis = 0> (all)
    """,
    "mapped": """
        rows = SplitToSequence (x, three)
        all = SequenceMap (rows, head) <body = g (float[] row, float[] other) => (float[] sum) {
            sum = Add (row, other)
        }>
        y = ConcatFromSequence <axis = 0> (all)
    """,
}


def model_of(text):
    return parse(f"{START} {text} }}", **CONSTANTS)


def agree(program, model, *inputs):
    results = map_tensors(lambda x: x.numpy(), program(*inputs))
    results = results if len(program.outputs) > 1 else [results]
    for ours, theirs in zip(results, reference(model, *inputs), strict=True):
        assert isinstance(ours, list) == isinstance(theirs, list)
        pairs = zip(ours, theirs, strict=True) if isinstance(ours, list) else [(ours, theirs)]
        for a, b in pairs:
            np.testing.assert_allclose(a, b, 1e-4, 1e-5, strict=True)


@pytest.mark.long
@pytest.mark.parametrize("name", LOOPS)
def test_other_numbers_of_trips_take_no_other_trace(device, name, caplog):
    model = model_of(LOOPS[name])
    program = devmem.onnx.load(model, device, shapes={"x": (5, 3, 4)})
    for seed, length in enumerate((5, 7, 8, 19)):
        agree(program, model, normal(length, 3, 4, seed=seed))
    caplog.set_level(logging.INFO, "devmem")
    for length in (6, 13, 90):
        agree(program, model, normal(length, 3, 4, seed=length))
    reads_shape = name == "a shape that is read in the body"  # whose 0 and 1 broadcast
    assert reads_shape or not [x for x in caplog.messages if x.startswith("Compiling")]
    agree(program, model, normal(1, 2, 4))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(5 * int(os.environ.get("DEVMEM_ONNX_ROUNDS", "1"))))
def test_generated_models(device, seed):
    model = recipes.model(seed)
    program = devmem.onnx.load(model, device, shapes={model.graph.input[0].name: (3, 4)})
    for number in range(5):
        agree(program, model, recipes.data(seed + number))


def test_the_recipes_use_all_their_operators():
    text = "".join(onnx.printer.to_text(recipes.model(seed)) for seed in range(20))
    assert not [name for name in recipes.OPERATORS if f"= {name} " not in text]


def test_an_empty_sequence_is_an_output_but_cannot_be_joined(device):
    text = LOOPS["unbound"].rpartition("y =")[0]
    model = model_of(text + "y = Identity (all)")
    program = devmem.onnx.load(model, device, shapes={"x": (3, 2, 4)})
    for length in (3, 0, 5, 0):
        agree(program, model, normal(length, 2, 4))
    joining = devmem.onnx.load(model_of(LOOPS["unbound"]), device, shapes={"x": (3, 2, 4)})
    with pytest.raises(ShapeError, match="empty sequence"):
        joining(normal(0, 2, 4))


def test_a_position_may_be_data_and_ranks_may_differ(device):
    model = parse("""(float[2, 3] x, int64 k) => (y, rest) {
        flat = Flatten <axis = 0> (x)
        total = ReduceSum <keepdims = 0> (x)
        all = SequenceConstruct (x, total, flat)
        chosen = SequenceAt (all, k)
        y = Neg (chosen)
        rest = SequenceErase (all, k)
    }""")
    program = devmem.onnx.load(model, device)
    for k in (0, 1, -1, 1, 0):
        agree(program, model, normal(2, 3), np.array(k))
    with pytest.raises(OutOfRange, match="position 3"):
        program(normal(2, 3), np.array(3))


def test_the_parts_of_a_split_may_be_data(device):
    model = parse("""(float[2, 6] x, int64[n] parts) => (y) {
        y = SplitToSequence <axis = -1> (x, parts)
    }""")
    program = devmem.onnx.load(model, device, shapes={"parts": (2,)})
    for parts in ([2, 4], [1, 0, 5], [6], [3, 1, 1, 1]):
        agree(program, model, normal(2, 6), np.array(parts))
    for parts in ([2, 2], [7, -1]):
        with pytest.raises(ShapeError, match="Cannot split"):
            program(normal(2, 6), np.array(parts))


def test_branches_give_sequences_and_optionals():
    model = parse("""(float[3] x, bool c) => (y, z) {
        y, z = If (c) <then_branch = a () => (seq(float[]) p, optional(float[3]) q) {
            p = SequenceConstruct (x, x)
            q = Optional (x)
        }, else_branch = b () => (seq(float[]) r, optional(float[3]) s) {
            r = SequenceEmpty ()
            s = Optional <type = float[3]> ()
        }>
    }""")
    session, x = devmem.onnx.InferenceSession(model.SerializeToString(), device="cpu"), normal(3)
    for truth in map(np.array, (True, False, True)):
        np.testing.assert_equal(session.run(None, {"x": x, "c": truth}), reference(model, x, truth))


def test_a_session_takes_sequences_and_optionals():
    model = parse("""(seq(float[n]) s, optional(float[2]) o) => (seq(float[n]) y, bool has) {
        y = SequenceInsert (s, w)
        has = OptionalHasElement (o)
    }""", w=normal(3))  # fmt: skip
    session = devmem.onnx.InferenceSession(model.SerializeToString(), device="cpu")
    for feed in ({"s": [normal(2), normal(5)], "o": normal(2)}, {"s": [normal(4)]}, {"s": []}):
        np.testing.assert_equal(session.run(None, feed), [[*feed["s"], normal(3)], "o" in feed])
    with pytest.raises(DtypeError, match="must be a list"):
        session.run(None, {"s": normal(2)})
    with pytest.raises(Unsupported, match="InferenceSession"):
        devmem.onnx.load(model, "cpu")


def test_each_trip_draws_other_numbers(device):
    inner = """h (int64 j, bool e) => (bool f, float[3] drawn) {
        drawn = RandomUniform <shape = [3], seed = 1.0> ()
        f = Identity (e)
    }"""
    model = parse(f"""(int64 n) => (y) {{
        y = Loop (n, "") <body = g (int64 i, bool c) => (bool d, float[n, 3] rows) {{
            rows = Loop (n, "") <body = {inner}>
            d = Identity (c)
        }}>
    }}""")
    program = devmem.onnx.load(model, device)
    drawn = program(np.array(5)).numpy()
    assert len(np.unique(drawn)) == drawn.size == 75
    np.testing.assert_array_equal(program(np.array(2)).numpy(), drawn[:2, :2])


def test_a_loop_with_lists_is_saved(tmp_path):
    model = model_of(LOOPS["decoding from the last"])
    devmem.onnx.load(model, "cpu", shapes={"x": (range(2, 9), 3, 4)}).save(tmp_path / "model")
    agree(devmem.load(tmp_path / "model"), model, normal(6, 3, 4))


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("y = Relu (none)", InvalidModel, "neither a sequence"),
        ("y = SequenceAt (x, zero)", InvalidModel, "needs a sequence"),
        ("y = SequenceAt (none, zero)", OutOfRange, "sequence of 0"),
        ("y = SequenceErase (none)", OutOfRange, "sequence of 0"),
        ("y = SequenceConstruct (x, zero)", DtypeError, "one dtype"),
        ("y = SequenceInsert (none, none)", InvalidModel, "needs a tensor"),
        ("y = SplitToSequence (x, zero)", ShapeError, "extent 0"),
        ("o = Optional <type = float> () y = OptionalGetElement (o)", OutOfRange, "is empty"),
    ],
)
def test_errors_name_their_cause(text, error, words):
    with pytest.raises(error, match=words):
        devmem.onnx.load(model_of(text), "cpu", shapes={"x": (2, 2, 4)})


def test_a_model_that_reads_is_compiled_once_for_all_texts(caplog):
    model = parse(
        """(int64[1, n] x) => (y) {
        total = ReduceSum <keepdims = 0> (x)
        y = Range (zero, total, one)
    }""",
        **CONSTANTS,
    )
    program = devmem.onnx.load(model, "cpu")
    program(np.ones((1, 9), np.int64))
    with caplog.at_level("INFO", "devmem"):
        for length in (4, 30):
            agree(program, model, np.ones((1, length), np.int64))
    assert not caplog.messages
