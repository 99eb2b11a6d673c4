"""Each model with inputs at a typical size. Another seed gives other data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.zoo import files, samples
from benchmarks.zoo.agreement import Agreement, as_detections, elementwise, in_direction
from benchmarks.zoo.samples import Array, Feed

_ENCODER, _DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"
_TRANSCRIBE_ENGLISH = [50258, 50259, 50359, 50363]
_WINDOW, _CONTEXT = 512, 64


@dataclass(frozen=True)
class Case:
    model: str
    make: Callable[[int], Feed]
    file: str = ""
    agree: Agreement = elementwise
    fixed: bool = True
    """Whether a user could fix its shapes ahead, which none can for a growing cache."""

    @property
    def path(self) -> Path:
        return files.path(self.model, self.file)

    def inputs(self, seed: int = 0) -> Feed:
        return self.make(seed)


def embedding_inputs(length: int, seed: int) -> Feed:
    ids = samples.tokens("minilm", length, seed)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def _image(height: int, width: int, seed: int) -> Feed:
    return {"image": samples.photo(height, width, seed)}


def _centred_image(seed: int) -> Feed:
    return {"image": 2 * samples.photo(224, 224, seed) - 1}


def _scene(seed: int) -> Feed:
    return {"pixel_values": 4 * samples.photo(480, 640, seed) - 2}


def _page(height: int, width: int, seed: int) -> Feed:
    return {"x": samples.page(height, width, seed)}


def _file_content(seed: int) -> Feed:
    text = np.frombuffer(samples.sentence(600, seed).encode(), np.uint8)
    return {"bytes": np.concatenate([text[:1024], text[-1024:]])[None].astype(np.int32)}


def _speech_windows(seed: int) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(samples.speech(seed), _CONTEXT + _WINDOW)
    return windows[::_WINDOW].copy()


def _voice_window(seed: int) -> Feed:
    state, rate = np.zeros((2, 1, 128), np.float32), np.array(samples.SPEECH_RATE, np.int64)
    return {"input": _speech_windows(seed)[10:11], "state": state, "sr": rate}


def _voice_sequence(seed: int) -> Feed:
    state = np.zeros((1, 1, 128), np.float32)
    return {"input": _speech_windows(seed), "h": state, "c": state}


def _features(seed: int) -> Feed:
    return {"input_features": samples.log_mel(samples.speech(seed))}


def _empty_cache(layers: int, heads: int, parts: tuple[str, ...] = ("",)) -> Feed:
    empty = np.zeros((1, heads, 0, 64), np.float32)
    names = (f"{k}.{p}{what}" for k in range(layers) for p in parts for what in ("key", "value"))
    return {f"past_key_values.{name}": empty for name in names}


def _as_past(outputs: Feed) -> Feed:
    present = {name: x for name, x in outputs.items() if name.startswith("present")}
    return {name.replace("present", "past_key_values"): x for name, x in present.items()}


def _transcript_start(seed: int) -> Feed:
    (heard,) = samples.reference("whisper", _features(seed), _ENCODER).values()
    return {
        "input_ids": np.array([_TRANSCRIBE_ENGLISH], np.int64),
        "encoder_hidden_states": heard,
        **_empty_cache(4, 6, ("decoder.", "encoder.")),
        "use_cache_branch": np.array([False]),
    }


def _transcript_token(seed: int) -> Feed:
    feed = _transcript_start(seed)
    outputs = samples.reference("whisper", feed, _DECODER)
    token = outputs["logits"][:, -1:].argmax(-1)
    return feed | _as_past(outputs) | {"input_ids": token, "use_cache_branch": np.array([True])}


def _prompt(seed: int) -> Feed:
    ids = samples.tokens("smollm2", 64, seed)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return feed | {"position_ids": np.arange(ids.size)[None]} | _empty_cache(30, 3)


def _next_token(model: str, seed: int) -> Feed:
    feed = _prompt(seed)
    outputs, length = samples.reference(model, feed), feed["input_ids"].size
    return {
        "input_ids": outputs["logits"][:, -1:].argmax(-1),
        "attention_mask": np.ones((1, length + 1), np.int64),
        "position_ids": np.array([[length]]),
        **_as_past(outputs),
    }


CASES = {
    "minilm": Case("minilm", partial(embedding_inputs, 32)),
    "minilm_int8": Case("minilm_int8", partial(embedding_inputs, 32), agree=in_direction),
    "magika": Case("magika", _file_content),
    "silero_vad": Case("silero_vad", _voice_window),
    "silero_vad_sequence": Case("silero_vad_sequence", _voice_sequence),
    "piper": Case("piper", samples.phonemes),
    "ppocr_detection": Case("ppocr_detection", partial(_page, 480, 640)),
    "ppocr_recognition": Case("ppocr_recognition", partial(_page, 48, 320)),
    "mobilenetv2": Case("mobilenetv2", partial(_image, 224, 224)),
    "ssdlite": Case("ssdlite", partial(_image, 320, 320), agree=as_detections),
    "yolo": Case("yolo", partial(_image, 480, 640), agree=as_detections),
    "detr": Case("detr", _scene),
    "unet": Case("unet", partial(_image, 512, 512)),
    "upscaler": Case("upscaler", partial(_image, 128, 128)),
    "swin_t": Case("swin_t", _centred_image),
    "vit": Case("vit", _centred_image),
    "vit_dynamo": Case("vit_dynamo", _centred_image),
    "whisper_encoder": Case("whisper", _features, _ENCODER),
    "whisper_start": Case("whisper", _transcript_start, _DECODER, fixed=False),
    "whisper_token": Case("whisper", _transcript_token, _DECODER, fixed=False),
    "smollm2_prompt": Case("smollm2", _prompt, fixed=False),
    "smollm2_token": Case("smollm2", partial(_next_token, "smollm2"), fixed=False),
    "smollm2_q4_prompt": Case("smollm2_q4", _prompt, agree=in_direction, fixed=False),
    "smollm2_q4_token": Case(
        "smollm2_q4", partial(_next_token, "smollm2_q4"), agree=in_direction, fixed=False
    ),
}
