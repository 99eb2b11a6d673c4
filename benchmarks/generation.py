"""SmolLM2-135M reads a prompt and generates text, in f32 and in 4 bits.

Every contender is fed the same tokens, so that all do the same work and their logits compare.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

import devmem
from benchmarks.harness import Bench, Prepare, Run, Table, WrongResult
from benchmarks.runtimes import with_llama_cpp
from benchmarks.runtimes.common import Array
from benchmarks.runtimes.with_onnxruntime import session
from benchmarks.zoo import samples
from benchmarks.zoo.files import NotExported, path

_SMOLLM2 = with_llama_cpp.Llama(30, 9, 3, 64, epsilon=1e-5, rope_base=1e5, context=8192)
_PAST = [f"past_key_values.{k}.{kind}" for k in range(_SMOLLM2.layers) for kind in ("key", "value")]
_OPENING, _GENERATED, _PROMPT = 8, 256, 128
_ROUNDING, _MARGIN = 1e-3, 1.05
"""Right logits lie about as near to the f32 model's as ONNX Runtime's do, from the same file."""


class Conversation(Protocol):
    def reset(self) -> None: ...

    def step(self, tokens: Array) -> Array:
        """Append the tokens, and return the last one's logits."""


class _Exported:
    """The exported model's loop. Without `reset_state`, the cache goes out and in as arrays."""

    def __init__(
        self, call: Callable[[dict[str, Any]], Any], reset_state: Callable[[], None] | None = None
    ) -> None:
        self._call, self._reset_state = call, reset_state
        self.reset()

    def reset(self) -> None:
        empty = np.zeros((1, _SMOLLM2.key_heads, 0, _SMOLLM2.depth), np.float32)
        self._length, self._past = 0, {} if self._reset_state else dict.fromkeys(_PAST, empty)
        if self._reset_state:
            self._reset_state()

    def step(self, tokens: Array) -> Array:
        start, self._length = self._length, self._length + tokens.size
        logits, *present = self._call({
            "input_ids": tokens,
            "attention_mask": np.ones((1, self._length), np.int64),
            "position_ids": np.arange(start, self._length)[None],
            **self._past,
        })  # fmt: skip
        self._past = dict(zip(self._past, present, strict=True))
        return logits[0, -1]


def _onnx_runtime(model: Path, threads: int) -> Conversation:
    return _Exported(functools.partial(session(model, threads).run, None))


def _with_arrays(model: Path, device: devmem.Device) -> Conversation:
    runner = devmem.onnx.InferenceSession(model, device=device)
    return _Exported(functools.partial(runner.run, None))


def _with_state(model: Path, device: devmem.Device) -> Conversation:
    step = devmem.onnx.load(model, device).stateful({"past_key_values.*": "present.*"})

    def call(feed: dict[str, Any]) -> list[Array]:
        logits = step(**feed)  # only the last token's are wanted, and no peer copies the others
        return [(logits[:, -1:] if logits.shape[1] > 1 else logits).numpy()]

    return _Exported(call, step.reset)


def _llama_cpp(threads: int) -> Conversation:
    model = path("smollm2", "q4_0.gguf")
    if not model.exists():
        with_llama_cpp.write_q4_0(path("smollm2"), draft := model.with_suffix(".part"), _SMOLLM2)
        draft.rename(model)
    return with_llama_cpp.Conversation(model, threads, 512)


def _talk(conversation: Conversation, steps: list[Array]) -> list[Array]:
    conversation.reset()
    logits = []
    for tokens in steps:
        logits.append(conversation.step(tokens).copy())
        logits[-1].argmax()
    return logits


def _distance(logits: list[Array], exact: list[Array]) -> float:
    """The root mean square difference, apart from each step's mean, which a softmax ignores."""
    return float(np.sqrt(np.var(np.subtract(logits, exact), -1).mean()))


def _compare(
    table: Table,
    case: str,
    model: Path,
    steps: list[Array],
    contenders: dict[str, Callable[[], Conversation]],
) -> None:
    """The first contender is ours."""
    if not table.wants(case):
        return
    exact, notes = _talk(_onnx_runtime(path("smollm2"), 0), steps), {}

    farthest = _ROUNDING + _MARGIN * _distance(_talk(_onnx_runtime(model, 0), steps), exact)

    def prepare(name: str) -> Run:
        talk = functools.partial(_talk, contenders[name](), steps)
        notes[f"{name} from f32"] = f"{_distance(talk(), exact):.4g}"
        return talk

    def check(logits: list[Array]) -> None:
        if not (distance := _distance(logits, exact)) <= farthest:
            raise WrongResult(f"its logits lie {distance:.3g} from the f32 model's")

    ours, *others = contenders
    peers: dict[str, Prepare] = {name: functools.partial(prepare, name) for name in others}
    table.compare(case, ours=lambda: prepare(ours), peers=peers, check=check, notes=notes)


def run(bench: Bench) -> None:
    if bench.seeded_weights:
        return
    try:
        floats, packed = path("smollm2"), path("smollm2_q4")
    except NotExported as error:
        bench.table("SmolLM2-135M").omitted["generation"] = str(error)
        return
    tokens = samples.tokens("smollm2", _OPENING + _GENERATED)
    one_by_one = np.split(tokens, range(_OPENING, tokens.size), 1)
    generate = f"generate {_GENERATED} tokens"
    cases = [
        (f"f32, {generate}, arrays", floats, one_by_one, _with_arrays),
        (f"f32, {generate}, stateful", floats, one_by_one, _with_state),
        (f"4 bits, {generate}, stateful", packed, one_by_one, _with_state),
        (f"4 bits, read {_PROMPT} tokens, stateful", packed, [tokens[:, :_PROMPT]], _with_state),
    ]
    for device in (each for each in bench.devices if each.backend == "cpu"):
        table = bench.table("SmolLM2-135M", device)
        for case, model, steps, ours in cases:
            contenders = {
                "devmem": functools.partial(ours, model, device),
                "ONNX Runtime": functools.partial(_onnx_runtime, model, bench.threads),
            }
            if model is packed:
                contenders["llama.cpp"] = functools.partial(_llama_cpp, bench.threads)
            _compare(table, case, model, steps, contenders)
