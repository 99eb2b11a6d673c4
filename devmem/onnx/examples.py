"""The shapes that a model is first compiled for: those given, and guesses at the others."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from devmem.errors import InvalidArgument, InvalidModel, LimitExceeded
from devmem.onnx.interface import Input, UnknownRank, check_input
from devmem.spec import Spec

Shapes = Mapping[str, Sequence[int | range]]
_FIRST_SIDE = 224
_FIRST_LENGTH = 128


def examples_of(inputs: Mapping[str, Input], shapes: Shapes) -> tuple[list[Spec], bool]:
    """Also tells whether any extent is a guess. A size that is given holds wherever its name is."""
    given = {name: Spec(shape, inputs[name].dtype) for name, shape in _by_input(inputs, shapes)}
    named: dict[str, int | range] = {}
    for name, example in given.items():
        check_input(name, inputs[name], example)
        for axis, label in enumerate(inputs[name].shape or ()):
            if isinstance(label, str) and label != "?":
                named.setdefault(label, dict(example.ranges).get(axis, example.shape[axis]))
    others = {name: x for name, x in inputs.items() if name not in given}
    guessed = any(isinstance(n, str) for x in others.values() for n in x.shape or ())
    given |= {name: _guess(name, declared, named) for name, declared in others.items()}
    return [given[name] for name in inputs], guessed


def _by_input(
    inputs: Mapping[str, Input], shapes: Shapes
) -> list[tuple[str, Sequence[int | range]]]:
    """A key that is no input's name may be a pattern with `*`. Names come last, and so win."""
    found, unknown = [], []
    for key in sorted(shapes, key=inputs.__contains__):
        names = [key] if key in inputs else [x for x in inputs if fnmatchcase(x, str(key))]
        found += [(name, shapes[key]) for name in names]
        unknown += [] if names else [str(key)]
    if unknown:
        raise InvalidArgument(
            f"The model has no input {', '.join(sorted(unknown))}. It has {', '.join(inputs)}."
        )
    return found


def _guess(name: str, declared: Input, named: Mapping[str, int | range]) -> Spec:
    if declared.shape is None:
        raise UnknownRank(f"The model gives no rank for input {name}. Pass its shape in `shapes`.")
    ranges = {label: sizes for label, sizes in named.items() if isinstance(sizes, range)}

    def extent(axis: int, label: int | str) -> int | range:
        if isinstance(label, int) or label in named:
            return label if isinstance(label, int) else named[label]
        if any(other in label for other in ranges):  # such as "past_length + length"
            return range(sum(sizes[-1] for sizes in ranges.values()) + 1)
        return 1 if not axis else _FIRST_SIDE if len(declared.shape or ()) == 4 else _FIRST_LENGTH

    try:
        return Spec([extent(*each) for each in enumerate(declared.shape)], declared.dtype)
    except LimitExceeded as error:
        raise InvalidModel(f"Input {name} has absurd dimensions. {error}") from None
