#!/usr/bin/env python3
"""Generate text greedily from a split decoder, with each cache kept on its stage's device.

    onnxsplit decoder -n 4
    python scripts/generate_text.py decoder.parts "The capital of France is" "Once upon a time"

Several prompts are generated together. It needs the `tokenizers` package.
"""

import argparse
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from os.path import isfile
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

    usage = "%(prog)s PARTS [TOKENIZER.json] PROMPT [PROMPT ...] [options]"
    parser = argparse.ArgumentParser(usage=usage, description=__doc__)
    parser.add_argument("parts", help="a parts folder")
    parser.add_argument("prompts", nargs="+", help="after a tokenizer.json, if the folder has none")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--devices", type=lambda text: text.split(","), metavar="cuda:0,cuda:1")
    parser.add_argument("--chunk", type=int, default=128, help="the prompt's tokens at a time")
    parser.add_argument("--max-batch", type=int, default=8, help="the prompts to join in a step")
    options = parser.parse_intermixed_args()
    first, *others = texts = options.prompts
    path = Path(options.parts, "tokenizer.json")
    if others and (first.endswith(".json") or isfile(first)):
        path, texts = Path(first), others
    if not path.is_file():
        parser.error(f"there is no {str(path)!r}. Split the model's folder, or name its tokenizer")
    tokenizer = Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on, only a compiled one encodes
        tokenizer = tokenizer.compile()
    prompts = [list(tokenizer.encode(text).ids) for text in texts]
    if not all(prompts):
        parser.error("a prompt has no tokens")
    max_batch = min(options.max_batch, len(prompts))

    def continued(prompt: list[int]) -> list[int]:
        return [*prompt, *generate(pipe, prompt, options.tokens, options.chunk)]

    # Each prompt has a thread and a sequence. The pipeline joins their steps.
    with (
        ThreadPoolExecutor(len(prompts)) as users,
        Pipeline(options.parts, options.devices, max_batch=max_batch) as pipe,
    ):
        print("\n\n".join(tokenizer.decode(ids) for ids in users.map(continued, prompts)))


if __name__ == "__main__":
    main()
