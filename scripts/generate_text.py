#!/usr/bin/env python3
"""Generate text from a split decoder, with each KV cache kept on its stage's device.

    onnxsplit decoder -n 4
    python scripts/generate_text.py decoder.parts "The capital of France is" "Once upon a time"
    python scripts/generate_text.py decoder.parts --chat --temperature 0.7 "Why is the sky blue?"

One prompt's text is printed as it comes, and several prompts are generated together. It needs
onnxsplit's `chat` extra.
"""

import argparse
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from os.path import isfile
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from onnxsplit import OnnxSplitError, Pipeline

Choose = Callable[[np.ndarray], int]
"""A function that picks the next token by its logits."""


def sampler(temperature: float = 0, top_p: float = 1, seed: int | None = None) -> Choose:
    """Return a function that draws among the likeliest tokens. Temperature 0 takes the best."""
    random = np.random.default_rng(seed)

    def choose(logits: np.ndarray) -> int:
        if not temperature:
            return int(logits.argmax())
        scores = logits.astype(np.float64)
        order = np.argsort(-scores)
        odds = np.exp((scores[order] - scores.max()) / temperature)
        odds = odds[: np.searchsorted(odds.cumsum(), top_p * odds.sum()) + 1]
        return int(order[random.choice(len(odds), p=odds / odds.sum())])

    return choose


def generate(
    pipe: Pipeline,
    prompt: Sequence[int],
    count: int,
    chunk: int | None = None,
    choose: Choose | None = None,
    stop_tokens: Collection[int] = (),
) -> Iterator[int]:
    """Yield up to `count` tokens that follow a prompt."""
    new, choose = list(prompt), choose or sampler()
    with pipe.sequence(chunk=chunk, logits_to_keep=1) as sequence:
        for _ in range(count):
            (logits,) = sequence.run(["logits"], {"input_ids": np.array([new], np.int64)})
            new = [choose(logits[0, -1])]
            if new[0] in stop_tokens:
                return
            yield new[0]


class Words:
    """A model's tokenizer, with its chat template and the tokens that end an answer."""

    def __init__(self, path: Path) -> None:
        """`path` is a `tokenizer.json`, beside which the model's configs lie."""
        from tokenizers import Tokenizer

        def config(name: str) -> dict[str, Any]:
            file = path.with_name(name)
            return json.loads(file.read_bytes()) if file.is_file() else {}

        self._tokenizer = Tokenizer.from_file(str(path))
        if hasattr(self._tokenizer, "compile"):  # from tokenizers 1.0 on, only that encodes
            self._tokenizer = self._tokenizer.compile()
        added = config(path.name).get("added_tokens", [])
        self._markers = [token["content"] for token in added if token.get("special")]
        settings, template = config("tokenizer_config.json"), path.with_name("chat_template.jinja")
        self._named = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token")
            if (token := settings.get(name))
        }
        self.template = (
            template.read_text("utf-8") if template.is_file() else settings.get("chat_template")
        )
        if isinstance(self.template, list):
            self.template = {each["name"]: each["template"] for each in self.template}["default"]
        models = [config("generation_config.json"), config("config.json")]
        models.append(config("genai_config.json").get("model", {}))
        ends = [model.get("eos_token_id") for model in models]
        ends.append(self._tokenizer.token_to_id(self._named.get("eos_token", "")))
        self.stop_tokens = {int(each) for end in ends if end is not None for each in np.ravel(end)}
        lengths = (m.get("context_length") or m.get("max_position_embeddings") for m in models)
        self.context: int | None = min(filter(None, lengths), default=None)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Return the prompt for an answer to some messages, or raise ValueError."""
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(reason: str) -> NoReturn:
            raise ValueError(reason)

        if not self.template:
            refuse("the model's tokenizer has no chat template")
        for marker in self._markers:  # with which a user could pose as the system
            if any(marker in message["content"] for message in messages):
                refuse(f"a message holds {marker!r}, which the model reads as a marker")
        options = {"trim_blocks": True, "lstrip_blocks": True}
        jinja = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"], **options)
        jinja.globals.update(raise_exception=refuse, strftime_now=datetime.now().strftime)
        try:
            template = jinja.from_string(self.template)
            text = template.render(messages=messages, add_generation_prompt=True, **self._named)
        except TemplateError as error:
            refuse(f"the chat template fails: {error}")
        text.encode()  # a lone surrogate, which JSON allows, raises ValueError here
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


def print_as_it_comes(words: Words, shown: list[int], tokens: Iterable[int]) -> None:
    printed = ""
    for token in tokens:
        shown.append(token)
        text = words.decode(shown).rstrip("\ufffd")  # a character may take several tokens
        print(text[len(printed) :], end="", flush=True)
        printed = text
    print(words.decode(shown)[len(printed) :])


def main() -> None:
    usage = "%(prog)s PARTS [TOKENIZER.json] PROMPT [PROMPT ...] [options]"
    parser = argparse.ArgumentParser(usage=usage, description=__doc__)
    add = parser.add_argument
    add("parts", help="a parts folder")
    add("prompts", nargs="+", help="after a tokenizer.json, if the folder has none")
    add("--chat", action="store_true", help="answer each prompt, by the model's chat template")
    add("--tokens", type=int, default=24, help="the most tokens to generate")
    add("--temperature", type=float, default=0, help="0 takes the likeliest token")
    add("--top-p", type=float, default=1, help="draw among tokens of this much probability")
    add("--seed", type=int)
    add("--devices", type=lambda text: text.split(","), metavar="cuda:0,cuda:1")
    add("--chunk", type=int, default=128, help="the prompt's tokens at a time")
    add("--max-batch", type=int, default=8, help="the prompts to join in a step")
    options = parser.parse_intermixed_args()
    first, *others = texts = options.prompts
    path = Path(options.parts, "tokenizer.json")
    if others and (first.endswith(".json") or isfile(first)):
        path, texts = Path(first), others
    if not path.is_file():
        parser.error(f"there is no {str(path)!r}. Split the model's folder, or name its tokenizer")
    if options.temperature < 0:
        parser.error("--temperature is at least 0")
    words = Words(path)
    try:
        chats = ([{"role": "user", "content": text}] for text in texts)
        prompts = list(map(words.encode_chat, chats) if options.chat else map(words.encode, texts))
    except ValueError as error:
        parser.error(str(error))
    if not all(prompts):
        parser.error("a prompt has no tokens")

    def answer(prompt: list[int]) -> Iterator[int]:
        choose = sampler(options.temperature, options.top_p, options.seed)
        return generate(pipe, prompt, options.tokens, options.chunk, choose, words.stop_tokens)

    starts = [[] if options.chat else list(prompt) for prompt in prompts]
    max_batch = min(options.max_batch, len(prompts))
    try:
        with Pipeline(options.parts, options.devices, max_batch=max_batch) as pipe:
            if len(prompts) == 1:
                return print_as_it_comes(words, starts[0], answer(prompts[0]))
            # Each prompt has a thread and a sequence. The pipeline batches their steps.
            with ThreadPoolExecutor(len(prompts)) as users:
                answers = users.map(list, map(answer, prompts))
                whole = (start + tokens for start, tokens in zip(starts, answers, strict=True))
                return print("\n\n".join(map(words.decode, whole)))
    except OnnxSplitError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
