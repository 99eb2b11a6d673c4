"""llama.cpp, through `gguf` and `llama-cpp-python`. Build the latter here, for this processor:

pip install --no-binary llama-cpp-python llama-cpp-python gguf
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.runtimes.common import Array

_PRODUCTS = {
    "self_attn/q_proj": "attn_q",
    "self_attn/k_proj": "attn_k",
    "self_attn/v_proj": "attn_v",
    "self_attn/o_proj": "attn_output",
    "mlp/gate_proj": "ffn_gate",
    "mlp/up_proj": "ffn_up",
    "mlp/down_proj": "ffn_down",
}
_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}


class Llama(NamedTuple):
    """What the weights of a Llama model with tied embeddings do not show."""

    layers: int
    heads: int
    key_heads: int
    depth: int
    epsilon: float
    rope_base: float
    context: int


def write_q4_0(source: Path, target: Path, model: Llama) -> None:
    """Convert optimum's ONNX file. All matrices get 4 bits, the embeddings too."""
    import gguf

    weights = _weights(source, model)
    writer = gguf.GGUFWriter(target, "llama")
    tokens, width = weights["token_embd"].shape
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(tokens)
    writer.add_context_length(model.context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(len(weights["blk.0.ffn_up"]))
    writer.add_block_count(model.layers)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.key_heads)
    writer.add_rope_dimension_count(model.depth)
    writer.add_rope_freq_base(model.rope_base)
    writer.add_layer_norm_rms_eps(model.epsilon)
    for name, array in weights.items():
        kind = gguf.GGMLQuantizationType["Q4_0" if array.ndim == 2 else "F32"]
        stored = gguf.quantize(np.ascontiguousarray(array), kind)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _weights(source: Path, model: Llama) -> dict[str, Array]:
    import onnx

    graph = onnx.load(source).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    matrices = {node.name: node.input[1] for node in graph.node if node.op_type == "MatMul"}
    weights = {
        "token_embd": arrays["model.embed_tokens.weight"],
        "output_norm": arrays["model.norm.weight"],
    }
    for layer in range(model.layers):
        for theirs, ours in _NORMS.items():
            weights[f"blk.{layer}.{ours}"] = arrays[f"model.layers.{layer}.{theirs}.weight"]
        for theirs, ours in _PRODUCTS.items():
            matrix = arrays[matrices[f"/model/layers.{layer}/{theirs}/MatMul"]].T
            if ours in ("attn_q", "attn_k"):  # It rotates neighbours, and not a head's halves.
                halves = matrix.reshape(-1, 2, model.depth // 2, matrix.shape[1])
                matrix = halves.swapaxes(1, 2).reshape(matrix.shape)
            weights[f"blk.{layer}.{ours}"] = matrix
    return weights


class Conversation:
    """It computes logits for the last token of each step only."""

    def __init__(self, model: Path, threads: int, length: int) -> None:
        import llama_cpp

        self._library: Any = llama_cpp
        options = {"n_ctx": length, "n_threads": threads, "n_threads_batch": threads}
        self._model = llama_cpp.Llama(str(model), verbose=False, flash_attn=True, **options)

    def reset(self) -> None:
        self._model.reset()

    def step(self, tokens: Array) -> Array:
        self._model.eval(tokens.ravel().tolist())
        logits = self._library.llama_get_logits_ith(self._model.ctx, -1)
        return np.ctypeslib.as_array(logits, (self._model.n_vocab(),)).copy()
