"""Sequences: chunked prompts, caches in place, rewinding, many at once, and any state."""

import asyncio
import json
import threading
from itertools import pairwise

import numpy as np
import pytest

from onnxsplit import InputError, Pipeline, RunError, bench_folder, split_to_folder
from onnxsplit.ort.stage import Stage

from ..models.decoder import causal_decoder, fused_decoder, greedy_steps, step_feeds
from ..support import ROOT, assert_same, normal, parse, python, session

PROMPT = [(7 * k) % 20 for k in range(61)]


@pytest.fixture(params=[causal_decoder, fused_decoder])
def decoder(request, tmp_path):
    split_to_folder(model := request.param(), tmp_path / "out", 3, verify=False)
    with Pipeline(tmp_path / "out", threads=1) as pipe:
        yield model, pipe


def follows(sequence, pipe, steps, past=0):
    for ids, logits in steps:
        assert_same([logits], sequence.run(["logits"], step_feeds(pipe, ids, past)), 1e-4)
        past += ids.shape[1]


@pytest.mark.parametrize("chunk", [None, 1, 7, 60, 61])
def test_a_prompt_in_chunks_and_the_tokens_after_it_are_the_models(decoder, chunk):
    model, pipe = decoder
    with pipe.sequence(chunk=chunk) as sequence:
        follows(sequence, pipe, greedy_steps(model, PROMPT, 8))  # past a buffer's 64 places


@pytest.mark.parametrize("rows", [1, 2])
def test_all_outputs_of_a_chunked_batch_are_the_whole_steps(decoder, rows):
    _, pipe = decoder
    feeds = step_feeds(pipe, [PROMPT, PROMPT[::-1]][:rows], 0)
    with pipe.sequence(chunk=16) as chunked, pipe.sequence() as whole:
        assert_same(whole.run(None, feeds), chunked.run(None, feeds), 1e-4)


def test_a_step_that_fails_in_a_late_chunk_changes_nothing(decoder):
    model, pipe = decoder
    ((_, logits),) = greedy_steps(model, PROMPT, 1)
    with pipe.sequence(chunk=8) as sequence:
        sequence.run(["logits"], step_feeds(pipe, PROMPT[:20], 0))
        with pytest.raises(RunError, match="part-00"):
            sequence.run(["logits"], step_feeds(pipe, [3] * 30 + [999] + [3] * 20, 20))
        (rest,) = sequence.run(["logits"], step_feeds(pipe, PROMPT[20:], 20))
    assert_same(logits[:, 20:], rest, 1e-4)


@pytest.mark.parametrize("mask", [[1] * 6 + [0] * 3, [0] * 3 + [1] * 6])
def test_a_padded_step_is_the_models_and_spoils_no_cache(tmp_path, mask):
    split_to_folder(model := fused_decoder(), tmp_path / "out", 2, verify=False)
    empty = {port.name: np.zeros((1, 2, 0, 16), np.float32) for port in model.graph.input[2:]}
    padded = {"input_ids": np.int64([PROMPT[:9]]), "attention_mask": np.int64([mask])}
    with Pipeline(tmp_path / "out") as pipe, pipe.sequence(chunk=4) as sequence:
        expected = session(model).run(["logits"], empty | padded)[0]
        assert_same(expected[:, :6], sequence.run(["logits"], padded)[0][:, :6], 1e-4)
        sequence.reset()
        first, *later = greedy_steps(model, PROMPT[:8], 3)
        follows(sequence, pipe, [first])
        sequence.run(["logits"], padded | {"input_ids": np.int64([[5]])})
        sequence.rewind(5)
        sequence.run(["logits"], step_feeds(pipe, PROMPT[5:8], 5))
        follows(sequence, pipe, later, past=8)


def test_rewinding(decoder):
    model, pipe = decoder
    first, *later = greedy_steps(model, PROMPT[:9], 4)
    with pipe.sequence() as sequence:
        sequence.submit(["logits"], step_feeds(pipe, PROMPT[:30], 0))
        with pytest.raises(InputError, match="has 30"):
            sequence.rewind(31)
        sequence.rewind(9)
        follows(sequence, pipe, later, past=9)
        sequence.rewind(0)
        follows(sequence, pipe, [first])


def test_a_fused_attentions_cache_is_copied_only_to_grow_by_about_an_eighth(tmp_path, monkeypatch):
    split_to_folder(fused_decoder(1), tmp_path / "out", 1, verify=False)
    widths, stack = [], Stage._stack
    monkeypatch.setattr(
        Stage, "_stack", lambda *given: widths.append(given[1].width) or stack(*given)
    )
    with Pipeline(tmp_path / "out") as pipe, pipe.sequence() as sequence:
        sequence.run(["logits"], step_feeds(pipe, [1] * 800, 0))
        for past in range(800, 1100):
            sequence.run(["logits"], step_feeds(pipe, [1], past))
        sizes = sorted(set(widths))
        (cache,) = sequence.run(["present_0_key"], step_feeds(pipe, [1], 1100))
    assert len(sizes) == 3 and cache.shape == (1, 2, 1101, 16)
    assert all(1.12 < after / before < 1.17 for before, after in pairwise([800, *sizes]))


def test_an_output_is_not_overwritten_by_the_next_step(decoder):
    model, pipe = decoder
    steps = list(greedy_steps(model, [3], 5))
    with pipe.sequence() as sequence:
        outputs = [sequence.run(["logits"], {"input_ids": ids})[0] for ids, _ in steps]
    assert_same([logits for _, logits in steps], outputs, 1e-4)


def test_steps_of_many_sequences_are_submitted_ahead_and_keep_their_order(decoder):
    model, pipe = decoder
    expected = [list(greedy_steps(model, PROMPT[k : k + 5], 12)) for k in range(2)]
    with pipe.sequence() as a, pipe.sequence(chunk=2) as b:
        futures = [
            (logits, sequence.submit(["logits"], step_feeds(pipe, ids, step and step + 4)))
            for step, both in enumerate(zip(*expected, strict=True))
            for sequence, (ids, logits) in zip((a, b), both, strict=True)
        ]
    for logits, future in futures:
        assert_same([logits], future.result(), 1e-4)


def test_a_token_waits_for_one_chunk_of_anothers_prompt_at_most(decoder, monkeypatch):
    _, pipe = decoder
    pipe.sequence(chunk=10).run(["logits"], step_feeds(pipe, PROMPT[:20], 0))  # the trial
    last, lengths, at_work = pipe._engine.chain.stages[-1], [], threading.Event()
    line, run = pipe._engine.scheduler.workers.queues[-1], last.run

    def slowest(inputs, call):
        at_work.set()
        while not lengths and line.empty():  # until the token waits too
            at_work.wait()
        outputs = run(inputs, call)
        lengths.append(outputs["logits"].shape()[1])
        return outputs

    monkeypatch.setattr(last, "run", slowest)
    with pipe.sequence(chunk=10) as long, pipe.sequence() as short:
        prompt = long.submit(["logits"], step_feeds(pipe, PROMPT[:60], 0))
        at_work.wait()
        short.run(["logits"], step_feeds(pipe, [1], 0))
        prompt.result()
    assert lengths == [10, 1, 10, 10, 10, 10, 10]


def test_arun(decoder):
    model, pipe = decoder

    async def generate(prompt):
        with pipe.sequence(chunk=4) as sequence:
            past = 0
            for ids, logits in greedy_steps(model, prompt, 4):
                assert_same(
                    [logits], await sequence.arun(["logits"], step_feeds(pipe, ids, past)), 1e-4
                )
                past += ids.shape[1]
        return past

    async def serve():
        return await asyncio.gather(*(generate(PROMPT[:n]) for n in range(1, 13)))

    assert asyncio.run(serve()) == list(range(4, 16))


@pytest.mark.parametrize(
    "states",
    [
        {"cached_*": "new_cached_*"},
        {"cached_sum": "new_cached_sum", "cached_count": "new_cached_count"},
    ],
)
def test_states_of_any_name_start_from_zeros(states, tmp_path):
    model = parse(
        """g (float[N,4] x, float[2,N,4] cached_sum, int64[N] cached_count)
            => (float[2,N,4] y, float[2,N,4] new_cached_sum, int64[N] new_cached_count) {
            new_cached_sum = Add(cached_sum, x)  y = MatMul(new_cached_sum, w)
            new_cached_count = Add(cached_count, one) }""",
        w=(4, 4),
        one=np.int64(1),
    )
    split_to_folder(model, tmp_path / "out", 2, verify=False)
    held = {"cached_sum": np.zeros((2, 3, 4), np.float32), "cached_count": np.zeros(3, np.int64)}
    with Pipeline(tmp_path / "out") as pipe, pipe.sequence(states=states) as sequence:
        for seed in range(3):
            expected = session(model).run(None, held | {"x": normal(3, 4, seed=seed)})
            held = dict(zip(held, expected[1:], strict=True))
            outputs = sequence.run(None, {"x": normal(3, 4, seed=seed)})
            assert_same(expected, outputs, 1e-5)
            outputs[1][:] = 99  # the caller's own copy
        with pytest.raises(InputError, match="rewound"):
            sequence.rewind(1)
        for options in ({"states": {"cached_sun": "y"}}, {"states": states, "chunk": 2}):
            with (
                pytest.raises(InputError, match=r"Did you mean|in chunks"),
                pipe.sequence(**options),
            ):
                pass


def test_bench_measures_chunks(tmp_path):
    split_to_folder(model := fused_decoder(), tmp_path / "out", 2, verify=False)
    assert bench_folder(tmp_path / "out", model, chunk=8, seconds=0).latency > 0


def test_the_script_generates_the_models_text(tmp_path):
    pytest.importorskip("tokenizers")
    words = {f"w{k}": k for k in range(20)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "w0"}
    content = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    split_to_folder(fused_decoder(), tmp_path / "out", 2, verify=False)
    script = [ROOT / "scripts/generate_text.py", tmp_path / "out", tmp_path / "tokenizer.json"]
    said = python(*script, "w3 w1 w4", "--tokens", 5, "--chunk", 2, check=True).stdout
    expected = [
        f"w{logits[0, -1].argmax()}" for _, logits in greedy_steps(fused_decoder(), [3, 1, 4], 5)
    ]
    assert said.split() == ["w3", "w1", "w4", *expected]
    (tmp_path / "tokenizer.json").rename(tmp_path / "out/tokenizer.json")
    prompts = [[3, 1, 4], [5], [9, 2, 6, 5, 3], [5, 8], [9, 7, 9, 3]]
    texts = [" ".join(f"w{k}" for k in prompt) for prompt in prompts]
    said = python(*script[:2], *texts, "--tokens", 5, check=True).stdout
    for prompt, text in zip(prompts, said.strip().split("\n\n"), strict=True):
        made = (logits[0, -1].argmax() for _, logits in greedy_steps(fused_decoder(), prompt, 5))
        assert text.split() == [f"w{k}" for k in (*prompt, *made)]
