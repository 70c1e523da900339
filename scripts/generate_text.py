#!/usr/bin/env python3
"""Generate text greedily from a split decoder, with each cache kept on its stage's device.

    onnxsplit decoder -n 4
    python scripts/generate_text.py decoder.parts "The capital of France is"

It needs the `tokenizers` package.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from onnxsplit import Pipeline


def generate(
    pipe: Pipeline, prompt: Sequence[int], count: int, chunk: int | None = None
) -> Iterator[int]:
    shapes = {port.name: port.shape for port in pipe.get_inputs()}
    new, seen = list(prompt), 0
    with pipe.sequence(chunk=chunk) as sequence:
        for _ in range(count):
            total = seen + len(new)
            feeds = {
                "input_ids": np.array([new], np.int64),
                "attention_mask": np.ones((1, total), np.int64),
            }
            if "position_ids" in shapes:  # Qwen3.5 takes them three times, as for an image
                repeats = [*shapes["position_ids"][:-2], 1, 1]
                feeds["position_ids"] = np.tile(np.arange(seen, total, dtype=np.int64), repeats)
            (logits,) = sequence.run(["logits"], {k: v for k, v in feeds.items() if k in shapes})
            new, seen = [int(logits[0, -1].argmax())], total
            yield new[0]


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", help="a parts folder")
    parser.add_argument("tokenizer", nargs="?", help="a tokenizer.json (default: the folder's)")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--devices", type=lambda text: text.split(","), metavar="cuda:0,cuda:1")
    parser.add_argument("--chunk", type=int, default=128, help="the prompt's tokens at a time")
    options = parser.parse_intermixed_args()
    path = Path(options.tokenizer or Path(options.parts, "tokenizer.json"))
    if not path.is_file():
        parser.error(f"there is no {str(path)!r}. Split the model's folder, or name its tokenizer")
    tokenizer = Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on, only a compiled one encodes
        tokenizer = tokenizer.compile()
    prompt = list(tokenizer.encode(options.prompt).ids)
    with Pipeline(options.parts, options.devices) as pipe:
        tokens = list(generate(pipe, prompt, options.tokens, options.chunk))
    print(tokenizer.decode([*prompt, *tokens]))


if __name__ == "__main__":
    main()
