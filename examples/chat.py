"""Answer a question with SmolLM2, whose KV cache stays on the device.

pip install tokenizers
python -m benchmarks.zoo smollm2  # or smollm2_q4; exports the model once, and prints its path
python examples/chat.py MODEL "What is the capital of France?" [--tokens 200]
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import devmem

TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a question with SmolLM2.")
    parser.add_argument("model", type=Path, help="its model.onnx, beside its tokenizer.json")
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=200, help="the longest answer")
    options = parser.parse_args()
    step = devmem.onnx.load(options.model).stateful({"past_key_values.*": "present.*"})
    tokenizer = Tokenizer.from_file(str(options.model.with_name("tokenizer.json"))).compile()

    new, length, answer = tokenizer.encode(TURN.format(options.question)).ids, 0, []
    while len(answer) < options.tokens:
        positions = np.arange(length, length := length + len(new))
        logits = step(
            input_ids=np.array([new]),
            attention_mask=np.ones((1, length), np.int64),
            position_ids=positions[None],
        )
        new = [int(logits.numpy()[0, -1].argmax())]
        if new == [tokenizer.token_to_id("<|im_end|>")]:
            break
        answer += new
    print(tokenizer.decode(answer))


if __name__ == "__main__":
    try:
        main()
    except devmem.Error as error:
        sys.exit(f"chat: {error}")
