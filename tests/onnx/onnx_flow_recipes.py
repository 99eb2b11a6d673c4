"""Random models with branches, loops, sequences and optionals inside one another.

Each recipe takes and gives a matrix of four columns, and a sequence of such that is never empty.
All values are small whole numbers, so that no rounding can change a decision.
"""

import random
from itertools import count

import numpy as np
from onnx_support import parse

OPERATORS = set(
    """
    ConcatFromSequence If Loop Optional OptionalGetElement OptionalHasElement Scan SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
    SplitToSequence
    """.split()  # noqa: SIM905
)
_CONSTANTS = {f"n{k}": k for k in range(5)} | {"last": -1, "zero": [0], "six": [6], "yes": True}
_CONSTANTS |= {"prime": np.float32(11), "half": np.float32(4.5)}
_CONSTANTS |= {"w": np.arange(16, dtype=np.float32).reshape(4, 4) % 3}
MATRIX, SEQUENCE = "float[?, 4]", "seq(float[?, 4])"


class Writer:
    """Writes a model in ONNX's text format."""

    def __init__(self, seed):
        self.rng, self._numbers, self._lines = random.Random(seed), count(), []

    def name(self):
        return f"v{next(self._numbers)}"

    def add(self, operator, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
        call = f"{operator} {listed and f'<{listed}>'} ({', '.join(inputs)})"
        self._lines.append(f"{', '.join(names)} = {call}")
        return names[0] if outputs == 1 else names

    def graph(self, takes, gives, function):
        inputs, outer, self._lines = [self.name() for _ in takes], self._lines, []
        outputs = [self.add("Identity", x) for x in function(*inputs)]
        lines, self._lines = "\n".join(self._lines), outer
        left, right = (
            ", ".join(map(" ".join, zip(*side, strict=True)))
            for side in ((takes, inputs), (gives, outputs))
        )
        return f"{self.name()} ({left}) => ({right}) {{ {lines} }}"

    def steps(self, depth, x, s):
        for recipe in self.rng.choices(_FLAT + _NESTED * 2 * bool(depth), k=self.rng.randint(2, 3)):
            x, s = recipe(self, depth - 1, x, s)
        return x, s

    def hashed(self, x, modulus):
        return self.add(
            "Mod", self.add("Cast", self.add("ReduceSum", x, keepdims=0), to=7), modulus
        )

    def position(self, x, s):
        kind = self.rng.choice(["n0", "last", "data"])
        return self.hashed(x, self.add("SequenceLength", s)) if kind == "data" else kind

    def mixed(self, x, other):
        return self.add("Mod", self.add("Add", x, other), "prime", fmod=1)

    def row(self, x):
        return self.add("ReduceSum", x, "zero", keepdims=0)


def _product(n, depth, x, s):
    return n.mixed(n.add("MatMul", x, "w"), n.row(n.add("SequenceAt", s, n.position(x, s)))), s


def _selection(n, depth, x, s):
    mask = n.add("Greater", n.add("Gather", x, "n1", axis=1), "half")
    return n.add("Compress", x, mask, axis=0), n.add("SequenceInsert", s, x)


def _insertion(n, depth, x, s):
    return x, n.add("SequenceInsert", s, x, n.position(x, s))


def _exchange(n, depth, x, s):
    position = n.position(x, s)
    rest = n.add("SequenceErase", s, position)
    return n.add("SequenceAt", s, position), n.add("SequenceInsert", rest, x)


def _joining(n, depth, x, s):
    return n.add("Slice", n.add("ConcatFromSequence", s, axis=0), "zero", "six"), s


def _splitting(n, depth, x, s):
    longer = n.add("Concat", x, "w", axis=0)
    return x, n.add("SplitToSequence", longer, n.rng.choice(["n2", "n3"]))


def _mapping(n, depth, x, s):
    body = n.graph([MATRIX, "float[4]"], [MATRIX], lambda each, row: [n.mixed(each, row)])
    return x, n.add("SequenceMap", s, n.row(x), body=body)


def _optional(n, depth, x, s):
    kept = n.add("Optional", s)
    get = n.graph([], [SEQUENCE], lambda: [n.add("OptionalGetElement", kept)])
    new = n.graph([], [SEQUENCE], lambda: [n.add("SequenceInsert", n.add("SequenceEmpty"), x)])
    return x, n.add("If", n.add("OptionalHasElement", kept), then_branch=get, else_branch=new)


def _branch(n, depth, x, s):
    truth = n.add("Equal", n.hashed(x, "n2"), "n0")
    first, second = (n.graph([], [MATRIX, SEQUENCE], lambda: n.steps(depth, x, s)) for _ in "ab")
    return n.add("If", truth, outputs=2, then_branch=first, else_branch=second)


def _loop(n, depth, x, s):
    def body(trip, going, x, s):
        x, s = n.steps(depth, n.mixed(x, n.add("Gather", "w", trip)), s)
        return n.add("Less", n.hashed(x, "n4"), "n3") if n.rng.random() < 0.5 else going, x, s

    graph = n.graph(["int64", "bool", MATRIX, SEQUENCE], ["bool", MATRIX, SEQUENCE], body)
    trips = n.rng.choice(["n3", n.hashed(x, "n4")])
    return n.add("Loop", trips, "yes", x, s, outputs=2, body=graph)


def _scan(n, depth, x, s):
    def body(state, row):
        return n.mixed(state, row), n.mixed(n.row(n.steps(depth, n.mixed(x, row), s)[0]), state)

    graph = n.graph(["float[4]"] * 2, ["float[4]"] * 2, body)
    backwards = {f"scan_{side}_directions": [n.rng.randint(0, 1)] for side in ("input", "output")}
    axes = {"num_scan_inputs": 1, "scan_input_axes": [n.rng.randint(0, 1)]}
    return n.add("Scan", n.row(x), "w", outputs=2, body=graph, **axes, **backwards)[1], s


_FLAT = [_product, _selection, _insertion, _exchange, _joining, _splitting, _mapping, _optional]
_NESTED = [_branch, _loop, _scan]


def model(seed):
    n = Writer(seed)
    depth = n.rng.randint(1, 2)
    graph = n.graph(
        ["float[rows, 4]"],
        [MATRIX, SEQUENCE],
        lambda x: n.steps(depth, x, n.add("SequenceConstruct", x, "w")),
    )
    return parse(graph.partition(" ")[2], **_CONSTANTS)


def data(seed):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 9, (rng.choice([1, 3, 3, 5]), 4)).astype(np.float32)
