"""The example chat server, with OpenAI's own client, on loopback."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakSet

import numpy as np
import pytest

from onnxsplit import Pipeline, split_to_folder

from ..models.decoder import fused_decoder, greedy_steps
from ..support import ROOT, held_up, python, saved

openai = pytest.importorskip("openai", reason="runs under `.ci/run servers`")
uvicorn = pytest.importorskip("uvicorn", reason="runs under `.ci/run servers`")

TEMPLATE = """{% for m in messages %}{{ {'system': 'w16', 'user': 'w17'}.get(m.role, 'w18') }}
{{ m.content }} {% endfor %}{% if add_generation_prompt %}w18{% endif %}"""
ASK = [{"role": "user", "content": "w3 w1 w4"}]


def expected(prompt=(17, 3, 1, 4, 18), count=8):
    steps = greedy_steps(fused_decoder(), list(prompt), count)
    return [f"w{logits[0, -1].argmax()}" for _, logits in steps]


@pytest.fixture
def folder(tmp_path):
    (home := tmp_path / "tiny").mkdir()
    saved(fused_decoder(), home / "model.onnx")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "model": {"type": "WordLevel", "vocab": {f"w{k}": k for k in range(20)}, "unk_token": "w0"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "added_tokens": [{"id": 20, "content": "<end>", "special": True, **flags}],
    }
    (home / "tokenizer.json").write_text(json.dumps(tokenizer))
    (home / "chat_template.jinja").write_text(TEMPLATE)
    split_to_folder(home, tmp_path / "parts", 2)
    return tmp_path / "parts"


@pytest.fixture
def served(folder, monkeypatch):
    """Give a function that asks the server, its pipeline, and the sequences that have tokens."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from serve_chat import Words, make_app

    with Pipeline(folder, max_batch=2) as pipe, socket.create_server(("127.0.0.1", 0)) as listener:
        sequences, start = WeakSet(), pipe.sequence
        pipe.sequence = lambda **options: sequences.add(made := start(**options)) or made
        app = make_app(pipe, Words(folder / "tokenizer.json"), "tiny", 2, 200_000)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with openai.OpenAI(base_url=address, api_key="none", max_retries=0) as client:

            def ask(messages=ASK, **options):
                settings = {"model": "tiny", "temperature": 0, "max_tokens": 8} | options
                return client.chat.completions.create(messages=messages, **settings)

            yield ask, pipe, lambda: [each for each in sequences if each.length]
        server.should_exit = True
        thread.join()


def test_an_answer_is_the_models_whole_or_streamed(served):
    ask, *_ = served
    whole = ask()
    assert whole.choices[0].message.content.split() == expected()
    assert (whole.choices[0].finish_reason, whole.usage.total_tokens) == ("length", 13)
    *chunks, last = ask(stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "".join(pieces).split() == expected() and sum(map(bool, pieces)) == 8
    assert chunks[-1].choices[0].finish_reason == "length" and last.usage == whole.usage


def test_users_get_their_own_answers(served):
    def answer(word):
        return (
            served[0]([{"role": "user", "content": f"w{word}"}]).choices[0].message.content.split()
        )

    with ThreadPoolExecutor(1) as other:
        for first, second in (3, 9), (5, 7):
            theirs = other.submit(answer, first)
            assert answer(second) == expected([17, second, 18])
            assert theirs.result() == expected([17, first, 18])


def test_a_stop_ends_the_answer_and_is_never_sent(served):
    text = " ".join(expected())
    stop = text[7:12]
    chunks = list(served[0](stream=True, stop=[stop]))
    assert (
        "".join(each.choices[0].delta.content or "" for each in chunks) == text.partition(stop)[0]
    )
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_sampling_follows_its_seed(served):
    texts = [served[0](temperature=2, seed=seed).choices[0].message.content for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert served[0](temperature=2, top_p=1e-6).choices[0].message.content.split() == expected()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "w1 " * 200_000}]}, "the context has 200000"),
        ({"messages": [{"role": "user", "content": "w1 <end>"}]}, "reads as a marker"),
        ({"temperature": -1}, "temperature"),
        ({"n": 2}, "n: "),
        ({"logprobs": True}, "logprobs"),
    ],
)
def test_a_bad_request_gets_its_cause(served, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        served[0](**options)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_place_and_its_sequence(served, stream):
    ask, pipe, with_tokens = served
    if stream:
        with held_up(pipe):
            streams = [ask(stream=True, max_tokens=None) for _ in range(2)]
            with pytest.raises(openai.RateLimitError, match="2 users"):
                ask()
        wait_for(lambda: len(with_tokens()) == 2)
        for each in streams:
            each.close()
    else:
        with pytest.raises(openai.APITimeoutError):
            ask(max_tokens=None, timeout=1)
    wait_for(lambda: not with_tokens())
    assert ask().choices[0].message.content.split() == expected()


def test_the_script_chats_and_ends_at_a_stop_token(folder):
    command = [ROOT / "scripts/generate_text.py", folder, "--chat", "w3 w1 w4", "--tokens", 8]
    words = expected()
    assert python(*command, check=True).stdout.split() == words
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [int(words[3][1:])]})
    )
    assert python(*command, check=True).stdout.split() == words[: words.index(words[3])]


def test_tokens_are_drawn_by_their_probabilities(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from generate_text import sampler

    choose, logits = sampler(2, top_p=0.85, seed=0), 2 * np.log(np.float32([0.1, 0.6, 0.3]))
    drawn = np.bincount([choose(logits) for _ in range(3000)]) / 3000
    np.testing.assert_allclose(drawn, [0, 2 / 3, 1 / 3], atol=0.03)
