"""`max_batch`: one-token steps of several sequences run as one batch, and each gets its own row."""

import asyncio
import gc
import json
import os
import signal
import threading
import weakref
from contextlib import nullcontext

import numpy as np
import onnxruntime
import pytest

from onnxsplit import (
    InputError,
    OnnxSplitError,
    Pipeline,
    RunError,
    bench_folder,
    split_to_folder,
    verify_folder,
)
from onnxsplit.cli.commands import bench_tables
from onnxsplit.ort import stacks
from onnxsplit.ort.stage import Stage
from onnxsplit.run.decoder import sequence as sequence_module
from onnxsplit.run.decoder.batching import Decode
from onnxsplit.run.decoder.kv_cache import KVCache

from ..models import stateful
from ..models.decoder import causal_decoder, fused_decoder, step_feeds, tiny_decoder
from ..support import assert_same, count_runs, held_up, normal, parse, python, wait_until_idle
from .crowd import NO_WORD, decode_batches, mill_about, together, users_of

pytestmark = pytest.mark.filterwarnings("error")
both_kinds = pytest.mark.parametrize("make", [causal_decoder, fused_decoder])
UNEQUAL = [1, 9, 4, 30, 2, 61, 17, 5]


@pytest.fixture
def pipeline(tmp_path):
    def opened(model, max_batch=8, parts=2, verify=True, **options):
        split_to_folder(model, tmp_path / "out", parts, verify=verify, force=True, **options)
        return Pipeline(tmp_path / "out", threads=1, max_batch=max_batch)

    return opened


@pytest.fixture
def seen(monkeypatch):
    return decode_batches(monkeypatch)


@pytest.fixture
def copies(monkeypatch):
    """A list that grows with each cache that is copied."""
    made, stack = [], Stage._stack
    monkeypatch.setattr(Stage, "_stack", lambda *arguments: made.append(None) or stack(*arguments))
    return made


@pytest.fixture
def bytes_in_copies(monkeypatch):
    """A function that gives the bytes of all copies of caches that are alive."""
    sizes, stack = weakref.WeakKeyDictionary(), Stage._stack

    def spy(*arguments):
        made = stack(*arguments)
        if not isinstance(made, np.ndarray):
            sizes[made] = made.numpy().nbytes
        return made

    def measure(pipe):
        wait_until_idle(pipe)
        gc.collect()
        return sum(sizes.values())

    monkeypatch.setattr(Stage, "_stack", spy)
    monkeypatch.setattr(onnxruntime.OrtValue, "__hash__", object.__hash__)
    return measure


def single(tmp_path):
    return Pipeline(tmp_path / "out", threads=1)


@both_kinds
@pytest.mark.parametrize("relay", [False, True])
def test_unequal_sequences_run_in_batches_and_each_gets_its_own_row(pipeline, seen, make, relay):
    with pipeline(make(), max_batch=4, relay=relay) as pipe:
        users = users_of(pipe, make(), UNEQUAL)
        for names in [["logits"]] * 4 + [None] * 2:
            together(users, names)
    assert sum(seen) == 6 * 8 and max(seen) == 4


@pytest.mark.parametrize(("threads", "batches"), [(2, 2), (4, 1), (None, 1)])
def test_stages_that_share_their_cores_form_one_batch(
    tmp_path, seen, monkeypatch, threads, batches
):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    split_to_folder(fused_decoder(), tmp_path / "out", 2)
    with Pipeline(tmp_path / "out", threads=threads, max_batch=8) as pipe:
        together(users_of(pipe, fused_decoder(), UNEQUAL))
    assert len(seen) == batches and sum(seen) == len(UNEQUAL)


def test_sequences_that_come_one_by_one_end_up_in_one_batch(pipeline, seen):
    with pipeline(fused_decoder(), parts=1) as pipe:
        users = users_of(pipe, fused_decoder(), UNEQUAL)
        for count in range(1, 9):
            together(users[:count])
        together(users)
    assert seen[-1] == 8


def test_padded_caches_are_batched_by_similar_length(pipeline, seen):
    def steps(past):
        return step_feeds(pipe, [1], past) | {"position_ids": np.int64([[past % 200]])}

    with pipeline(causal_decoder(1), parts=1) as pipe:
        lengths, sequences = [2000, 5, 2100, 9, 7], [pipe.sequence() for _ in range(5)]
        for sequence, past in zip(sequences, lengths, strict=True):
            sequence.run(["logits"], steps(past) | {"past_0": normal(1, 2, past, 16)})
        with held_up(pipe):
            answers = [
                s.submit(["logits"], steps(n + 1)) for s, n in zip(sequences, lengths, strict=True)
            ]
        assert all(answer.result() for answer in answers)
    assert sorted(seen) == [2, 3]


def test_it_is_off_by_default(pipeline, seen):
    with pipeline(fused_decoder(), max_batch=None) as pipe:
        together(users_of(pipe, fused_decoder(), UNEQUAL))
    assert not seen


@pytest.mark.parametrize("bad", [0, -1, 2.5, "8", True])
def test_a_bad_size_is_refused(pipeline, bad):
    with pytest.raises(OnnxSplitError, match="max_batch"):
        pipeline(fused_decoder(), bad)


@both_kinds
def test_while_the_same_sequences_step_no_cache_is_copied(pipeline, copies, make):
    with pipeline(make(), parts=1) as pipe:
        together(users := users_of(pipe, make(), [3, 20, 7, 11]))
        copies.clear()
        for _ in range(5):
            together(users)
    assert not copies


def test_an_absent_sequence_keeps_its_row_for_a_while(pipeline, seen, copies):
    with pipeline(fused_decoder(), parts=1) as pipe:
        together(users := users_of(pipe, fused_decoder(), [3, 20, 7, 11]))
        copies.clear()
        for some in ([0, 2, 3], [1, 2], [0, 1, 2, 3], [2]):
            together([users[k] for k in some])
        assert not copies
        for _ in range(5):
            together([users[0], users[3]])
        assert seen[-1] == 2
        together(users)


def test_a_sequence_by_itself_runs_in_the_calling_thread(pipeline, monkeypatch):
    threads, run = set(), Stage.run

    def spy(*arguments, **options):
        threads.add(threading.current_thread())
        return run(*arguments, **options)

    with pipeline(fused_decoder()) as pipe:
        monkeypatch.setattr(Stage, "run", spy)
        (user,) = users_of(pipe, fused_decoder(), [5])
        for token in range(3):
            user.run([token])
    assert threads == {threading.current_thread()}


@both_kinds
def test_a_bad_step_fails_alone_and_changes_nothing(pipeline, make):
    with pipeline(make(), parts=1) as pipe:
        users = users_of(pipe, make(), UNEQUAL[:4])
        for _ in range(2):  # before they have rows, and after
            with held_up(pipe):
                answers = [user.submit([NO_WORD if user is users[1] else 3]) for user in users]
            with pytest.raises(RunError, match="part-00"):
                answers.pop(1).result()
            for user, answer in zip([users[0], *users[2:]], answers, strict=True):
                user.check([3], answer.result())
            together(users)


def test_a_step_that_does_not_fit_fails_alone(pipeline, monkeypatch):
    def pages_for_100_tokens(shape, dtype, own_pages=stacks._own_pages):
        if shape[2] > 100:
            raise MemoryError("Unable to allocate that")
        return own_pages(shape, dtype)

    with pipeline(fused_decoder(), parts=1) as pipe:
        users = users_of(pipe, fused_decoder(), [5, 130, 9])
        users[1].sequence.run(["logits"], users[1].feeds([1] * 94))  # its buffers are now full
        users[1].text += [1] * 94
        with monkeypatch.context() as scarce:
            scarce.setattr(stacks, "_own_pages", pages_for_100_tokens)
            with held_up(pipe):
                first, longest, last = [user.submit([3]) for user in users]
            with pytest.raises(RunError, match="not enough memory"):
                longest.result()
            users[0].check([3], first.result())
            users[2].check([3], last.result())
            together(users[::2])
        together(users)


@both_kinds
@pytest.mark.parametrize("method", ["stack", "run"])
def test_a_failure_in_a_later_stage_loses_no_row(pipeline, make, monkeypatch, method):
    def refuse(*arguments, **options):
        refusals.append(None)
        raise RunError("not now")

    with pipeline(make(), parts=3, max_batch=12) as pipe:
        users, refusals, failed = users_of(pipe, make(), [*UNEQUAL, 3, 8, 63, 12]), [], 0
        together(users[:6])
        with monkeypatch.context() as broken:
            broken.setattr(pipe._engine.chain.stages[1], method, refuse)
            with held_up(pipe):
                answers = [user.submit([3]) for user in reversed(users)]
            for user, answer in zip(reversed(users), answers, strict=True):
                if isinstance(answer.exception(), RunError):
                    failed += 1
                else:
                    user.check([3], answer.result())
        assert refusals and (failed == len(users) or method == "stack")
        assert [user.sequence.length for user in users] == [len(user.text) for user in users]
        for _ in range(2):
            together(users)


def test_memory_follows_the_open_sequences(pipeline, bytes_in_copies):
    slot = 6 * 2 * 16 * 4  # the bytes of one token in all caches
    with pipeline(fused_decoder(), parts=1) as pipe:
        together(users := users_of(pipe, fused_decoder(), [800, 3, 4, 5, 6, 7]))
        assert 6 * 801 * slot <= bytes_in_copies(pipe) <= 1.17 * 6 * 801 * slot
        for user in users[:4]:
            user.close()
        assert bytes_in_copies(pipe) <= 2 * 100 * slot
        together(users[4:])
        users[4].sequence.reset()
        del users, user
        assert bytes_in_copies(pipe) == 0


@both_kinds
def test_the_collector_may_close_a_sequence_while_rows_are_moved(pipeline, make, monkeypatch):
    def stack_and_collect(*arguments, stack=Stage._stack):
        while garbage:
            garbage.pop().close()
        return stack(*arguments)

    with pipeline(make(), parts=1) as pipe:
        together((users := users_of(pipe, make(), [3, 20, 7, 11, 5]))[:4])
        garbage = [users.pop(1)]
        monkeypatch.setattr(Stage, "_stack", stack_and_collect)
        together(users)
        assert not garbage
        together(users)


@both_kinds
@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="Windows signals no thread")
def test_ctrl_c_in_a_running_batch_leaves_all_sequences_sound(pipeline, make, monkeypatch):
    def run_and_interrupt(*arguments, run=Stage.run, **options):
        if not stopped.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert stopped.wait(60)
        return run(*arguments, **options)

    stopped, stop = threading.Event(), Decode.stop
    with pipeline(make(), parts=1) as pipe:
        together(users := users_of(pipe, make(), [3, 20, 7]))
        monkeypatch.setattr(Stage, "run", run_and_interrupt)
        monkeypatch.setattr(Decode, "stop", lambda decode: stop(decode) or stopped.set())
        with pytest.raises(KeyboardInterrupt):
            users[0].run([1])
        wait_until_idle(pipe)
        assert users[0].sequence.length == 4
        together(users[1:])
        together(users)


@both_kinds
@pytest.mark.parametrize("count", [1, 3])
def test_a_step_whose_outputs_cannot_be_fetched_does_not_count(pipeline, make, monkeypatch, count):
    def refuse(*arguments):
        raise RunError("not now")

    with pipeline(make(), parts=1) as pipe:
        together(users := users_of(pipe, make(), [3, 20, 7][:count]))
        with monkeypatch.context() as broken:
            broken.setattr(KVCache, "fetch", refuse)
            with held_up(pipe):
                answers = [user.submit([3], None) for user in users]
            assert all(isinstance(answer.exception(), RunError) for answer in answers)
        together(users)


def test_a_warning_that_is_an_error_undoes_its_step(pipeline):
    with pipeline(tiny_decoder()) as pipe, pipe.sequence() as sequence:
        sequence.run(["logits"], step_feeds(pipe, [1, 2], 0))
        with pytest.raises(RuntimeWarning):
            sequence.run(["logits"], step_feeds(pipe, [3], 2))
        assert sequence.length == 2


def test_a_feed_of_none_is_left_out_and_a_generator_names_outputs(pipeline):
    with pipeline(fused_decoder()) as pipe:
        for user, names in zip(users_of(pipe, fused_decoder(), [3, 3]), [iter, list], strict=True):
            for token in range(3):
                feeds = user.feeds([token]) | ({"attention_mask": None} if token else {})
                user.check([token], [user.sequence.run(names(["logits"]), feeds)[0]])


@pytest.mark.parametrize(("shape", "fault"), [((3,), "no axis 1"), ((0, 1), "no rows")])
def test_tokens_of_a_wrong_shape_are_named(pipeline, shape, fault):
    with pipeline(causal_decoder()) as pipe, pytest.raises(InputError, match=fault):
        pipe.sequence().run(None, {"input_ids": np.ones(shape, np.int64)})


def test_each_sequence_owns_its_outputs(pipeline):
    with pipeline(fused_decoder(), parts=1) as pipe:
        users = users_of(pipe, fused_decoder(), [3, 4])
        with held_up(pipe):
            answers = [user.submit([1]) for user in users]
        assert all(answer.result()[0].flags.owndata for answer in answers)


@pytest.mark.parametrize("while_it_runs", [False, True])
def test_memory_comes_back_when_the_others_leave(
    pipeline, bytes_in_copies, monkeypatch, while_it_runs
):
    def run_and_drop(*arguments, run=Stage.run, **options):
        users.clear()
        gc.collect()
        return run(*arguments, **options)

    with pipeline(fused_decoder(), parts=1) as pipe:
        together(users := users_of(pipe, fused_decoder(), [800, 3, 4, 5]))
        full, last = bytes_in_copies(pipe), users.pop()
        if while_it_runs:
            monkeypatch.setattr(Stage, "run", run_and_drop)
            last.run([1])
        users.clear()
        gc.collect()
        assert bytes_in_copies(pipe) < full / 10
        last.run([2])


def test_a_first_use_trial_holds_up_no_other_step(pipeline, monkeypatch):
    def slow_trial(*arguments, trial=sequence_module.try_batch):
        begun.set()
        assert may_end.wait(60)
        return trial(*arguments)

    begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(sequence_module, "try_batch", slow_trial)
    with pipeline(fused_decoder(), verify=False) as pipe:
        waiting, other = users_of(pipe, fused_decoder(), [3, 4])
        answer = waiting.submit([1])
        assert begun.wait(60)
        other.check([1, 2], other.submit([1, 2]).result(60))
        may_end.set()
        waiting.check([1], answer.result())


def test_a_long_prompt_delays_a_batch_by_one_chunk(pipeline, seen):
    with pipeline(fused_decoder(), parts=1) as pipe:
        together(users := users_of(pipe, fused_decoder(), [3, 4, 5]))
        (late,) = users_of(pipe, fused_decoder(), [9], chunk=4)
        order, stage = [], pipe._engine.chain.stages[0]
        run = stage.run
        stage.run = lambda fed, call: order.append(fed["input_ids"].shape) or run(fed, call)
        with held_up(pipe):
            prompt = late.submit([1] * 40)
            answers = [user.submit([2]) for user in users]
        late.check([1] * 40, prompt.result())
        assert all(answer.result() for answer in answers)
    assert order.index((3, 1)) <= 1 and order.count((1, 4)) == 10


def test_an_event_loop_and_run_options(pipeline, seen):
    async def step(users):
        with held_up(pipe):
            steps = [
                asyncio.ensure_future(user.sequence.arun(["logits"], user.feeds([1]), options))
                for user, options in zip(users, [None, None, stopped, stopped], strict=True)
            ]
            await asyncio.sleep(0)
        return await asyncio.gather(*steps, return_exceptions=True)

    stopped = onnxruntime.RunOptions()
    stopped.terminate = True
    with pipeline(causal_decoder(), parts=1) as pipe:
        users = users_of(pipe, causal_decoder(), UNEQUAL[:4])
        answers = asyncio.run(step(users))
    users[0].check([1], answers[0])
    users[1].check([1], answers[1])
    assert [type(each) for each in answers[2:]] == [RunError] * 2 and seen == [2, 2]


@both_kinds
@pytest.mark.parametrize("seed", range(3))
def test_a_crowd_gets_what_each_gets_alone(pipeline, seen, make, seed):
    with pipeline(make(), max_batch=3 + 2 * seed, parts=1 + seed) as pipe:
        mill_about(pipe, make(), seed)
    assert max(seen) > 1


@pytest.mark.parametrize(
    "make",
    [stateful.grouped, lambda: stateful.grouped(counted=False), lambda: stateful.windowed(4)],
)
def test_lengths_from_counts_and_windowed_caches(pipeline, tmp_path, seen, make):
    def feeds(user, past, new):
        counts = {"last": np.int32([past + new - 1]), "total": np.array(past + new, np.int32)}
        lengths = counts if "last" in names else {"valid": np.ones((1, past + new), np.int64)}
        return lengths | {"x0": normal(1, new, 32, seed=100 * user + past)}

    lengths = [1, 3, 6, 11]
    with pipeline(make(), parts=1) as pipe, single(tmp_path) as alone:
        names = [port.name for port in pipe.get_inputs()]
        pairs = [(pipe.sequence(), alone.sequence()) for _ in lengths]
        for user, pair in enumerate(pairs):
            for sequence in pair:
                sequence.run(["y"], feeds(user, 0, lengths[user]))
        for some in [range(4)] * 3 + [[0, 1, 3]] + [range(4)] * 3:
            with held_up(pipe):
                answers = {k: pairs[k][0].submit(["y"], feeds(k, lengths[k], 1)) for k in some}
            for k, answer in answers.items():
                assert_same(pairs[k][1].run(["y"], feeds(k, lengths[k], 1)), answer.result(), 1e-4)
                lengths[k] += 1
    assert len(seen) == 7 and min(seen) >= 3


def in_pairs(pipe, alone, steps):
    """Each step has feeds for each sequence. They run in batches in `pipe`, and not in `alone`."""
    pairs = [(pipe.sequence(), alone.sequence()) for _ in steps[0]]
    for feeds in steps:
        with held_up(pipe):
            answers = [pair[0].submit(["y"], each) for pair, each in zip(pairs, feeds, strict=True)]
        for pair, each, answer in zip(pairs, feeds, answers, strict=True):
            assert_same(pair[1].run(["y"], each), answer.result(), 1e-4)


@pytest.mark.parametrize("past", [0, 2])
def test_a_batched_sequence_may_be_fed_other_caches(pipeline, tmp_path, past):
    def feeds(user, past):
        return {"x0": normal(1, 1, 32, seed=9 * user + past), "valid": np.ones((1, past + 1), int)}

    steps = [[feeds(user, past) for user in range(3)] for past in range(7)]
    caches = {f"old_{kind}{k}": normal(1, 1, past, 16, seed=k) for k in range(2) for kind in "kv"}
    for k in range(3):
        steps[4 + k][1] = feeds(1, past + k) | ({} if k else caches)
    model = stateful.grouped()
    with pipeline(model, parts=1) as pipe, single(tmp_path) as alone:
        in_pairs(pipe, alone, steps)


def test_a_fed_state_shows_no_length_and_a_warning_says_so(pipeline, tmp_path, seen):
    steps = [[{"x": normal(1, 4, 1, seed=9 * user + k)} for user in range(3)] for k in range(5)]
    steps[3][1]["before"] = normal(1, 4, 2)
    model = stateful.convolving()
    warned = pytest.warns(RuntimeWarning, match="do not show their number of tokens")
    with pipeline(model, parts=1) as pipe, single(tmp_path) as alone, warned:
        in_pairs(pipe, alone, steps)
    assert seen == [3, 3, 2, 2]


def test_caches_of_several_rows_are_not_taken_for_one(pipeline):
    with pipeline(fused_decoder(), parts=1) as pipe:
        (user,), wide = users_of(pipe, fused_decoder(), [4]), pipe.sequence()
        wide.run(["logits"], in_two_rows(pipe, [1, 2, 3], 0))
        with held_up(pipe):
            mistaken, right = wide.submit(["logits"], step_feeds(pipe, [4], 3)), user.submit([4])
        user.check([4], right.result())
        assert isinstance(mistaken.exception(), RunError) and wide.length == 3
        with pytest.warns(RuntimeWarning, match="several rows"):
            assert len(wide.run(["logits"], in_two_rows(pipe, [4], 3))[0]) == 2


def test_encoder_outputs_are_put_together_once_for_a_batch(pipeline, tmp_path, seen, monkeypatch):
    model = parse(
        """g (float[b,s,4] x, float[b,frames,4] encoder_hidden_states, float[b,1,4] h)
            => (float[b,s,4] y, float[b,1,4] after) {
            keys = Transpose<perm=[0,2,1]>(encoder_hidden_states)  scores = MatMul(x, keys)
            odds = Softmax(scores)  heard = MatMul(odds, encoder_hidden_states)  y = Add(heard, h)
            after = ReduceMean(y, time) }""",
        time=np.int64([1]),
    )
    steps = [[{"x": normal(1, 1, 4, seed=9 * user + k)} for user in range(3)] for k in range(7)]
    for seed, feeds in enumerate([*steps[0], steps[4][2]]):
        feeds["encoder_hidden_states"] = normal(1, 50, 4, seed=seed)
    fed, run = [], Stage.run
    roles = {"x": "data:tokens=1", "encoder_hidden_states": "fixed", "h": "state:output=after"}
    with pipeline(model, parts=1, roles=roles) as pipe, single(tmp_path) as alone:
        monkeypatch.setattr(Stage, "run", lambda *a, **named: fed.append(a[1]) or run(*a, **named))
        in_pairs(pipe, alone, steps)
    batches = {id(each["encoder_hidden_states"]) for each in fed if len(each["x"]) == 3}
    assert seen == [3] * 6 and len(batches) == 2


@pytest.mark.parametrize(
    ("sees", "is_batched"),
    [
        ("first = Sub(query, span)  near = Greater(key, first)", True),
        ("gap = Sub(query, key)  near = Less(gap, span)", True),
        ("a = Div(query, span)  b = Div(key, span)  near = Equal(a, b)", False),
        ("gap = Sub(query, key) a = Less(gap, span) b = Less(key, two) near = Or(a, b)", False),
    ],
    ids=["window", "distance", "chunked", "sinks"],
)
def test_a_mask_that_numbers_the_tokens_is_not_padded_on_the_left(pipeline, seen, sees, is_batched):
    model = causal_decoder(sees=sees)
    warned = (
        nullcontext()
        if is_batched
        else pytest.warns(RuntimeWarning, match="computes with a length or a position")
    )
    with pipeline(model, parts=1, verify=True) as pipe, warned:
        together(users_of(pipe, model, [13, 30, 20]))
    assert bool(seen) == is_batched


@pytest.mark.parametrize(("drift", "is_batched"), [(1.08, True), (2, False)])
def test_coarse_rounding_may_move_a_cache_further_than_the_logits(
    pipeline, tmp_path, seen, drift, is_batched
):
    """The state stands for a deep layer's cache in int4, whose rounding depends on the batch."""
    model = parse(
        """g (int64[b,s] ids, float[b,1,8] h) => (float[b,s,8] y, float[b,1,8] after) {
            w = DequantizeLinear(steps, scale)  e = Gather(table, ids)  y = MatMul(e, w)
            rows = Shape<end=1>(ids)  count = Cast<to=1>(rows)  rounding = Pow(drift, count)
            mean = ReduceMean(e, time)  moved = Mul(mean, rounding)  after = Add(h, moved) }""",
        table=(20, 8),
        steps=np.int8(20 * normal(8, 8)),
        scale=np.float32(0.01),
        drift=np.float32(drift),
        time=np.int64([1]),
    )
    steps = [[{"ids": np.int64([[user + k]])} for user in range(3)] for k in range(3)]
    warned = (
        nullcontext() if is_batched else pytest.warns(RuntimeWarning, match="'after'.* differed")
    )
    pipeline(model, parts=1, roles={"h": "state:output=after"}).close()
    pipe = Pipeline(tmp_path / "out", max_batch=8, assume_independent=True)
    with pipe, single(tmp_path) as alone, warned:
        in_pairs(pipe, alone, steps)
    assert bool(seen) == is_batched


def masks_of_padding(pipe, ids, past):
    feeds = step_feeds(pipe, ids, past)
    feeds["attention_mask"][0, 1] = 0
    return feeds


def in_two_rows(pipe, ids, past):
    return step_feeds(pipe, [ids, ids], past)


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    ("make", "feeds", "cause"),
    [
        (tiny_decoder, step_feeds, "Softmax 'odds0' is not shown to hide padding"),
        (causal_decoder, masks_of_padding, "'attention_mask' has padding"),
        (fused_decoder, in_two_rows, "several rows"),
    ],
)
def test_what_is_not_proven_runs_singly_with_one_warning(
    pipeline, tmp_path, make, feeds, cause, verify
):
    def answers(pipe):
        sequences, lengths = [pipe.sequence() for _ in range(4)], [2, 5, 3, 8]
        for sequence, length in zip(sequences, lengths, strict=True):
            sequence.run(["logits"], feeds(pipe, range(length), 0))
        for step in range(3):
            with held_up(pipe):
                futures = [
                    sequence.submit(["logits"], feeds(pipe, [4], length + step))
                    for sequence, length in zip(sequences, lengths, strict=True)
                ]
            yield [future.result() for future in futures]

    with pipeline(make(), verify=verify) as pipe, pytest.warns(RuntimeWarning) as caught:
        found = list(answers(pipe))
    with single(tmp_path) as alone:
        assert_same(list(answers(alone)), found)
    assert len(caught) == 1 and "steps run singly" in str(caught[0].message)
    assert cause in str(caught[0].message)


@pytest.mark.parametrize(("make", "side"), [(causal_decoder, "left"), (fused_decoder, "right")])
def test_verification_records_the_side_and_catches_a_false_one(pipeline, tmp_path, make, side):
    with pipeline(make(), parts=1, verify=True) as pipe:
        users, runs = users_of(pipe, make(), [2, 5]), count_runs(pipe)
        together(users)
    assert len(runs) == 1  # and so no trial
    path = tmp_path / "out/manifest.json"
    manifest = json.loads(path.read_text())
    assert manifest["proofs"]["decode_batches"]["side"] == side
    manifest["proofs"]["decode_batches"]["side"] = "right" if side == "left" else "left"
    path.write_text(json.dumps(manifest))
    assert "the manifest allows decode batches" in str(verify_folder(tmp_path / "out", make()))


def test_bad_feeds_do_not_spoil_the_trial(pipeline, seen):
    with pipeline(fused_decoder(), parts=1, verify=False) as pipe:
        users = users_of(pipe, fused_decoder(), [2, 5])
        feeds = users[0].feeds([1])
        with pytest.raises(RunError):
            users[0].sequence.run(["logits"], feeds | {"input_ids": np.float32([[1]])})
        with pytest.raises(InputError, match="no output 'logit'"):
            users[0].sequence.run(["logit"], feeds)
        users[0].run([1])
        together(users)
    assert seen == [2]


def test_a_forked_child_goes_on_with_batched_sequences(pipeline, tmp_path):
    pipeline(fused_decoder()).close()
    program = """if True:
        import os, sys, onnxsplit
        from tests.models.decoder import fused_decoder
        from tests.run.crowd import together, users_of
        pipe = onnxsplit.Pipeline(sys.argv[1], threads=1, max_batch=4)
        together(users := users_of(pipe, fused_decoder(), [2, 9, 4, 6]))
        child = os.fork() if hasattr(os, "fork") else 0
        for _ in range(3):
            together(users if child else users[::-1])
        sys.exit(child and os.waitpid(child, 0)[1] != 0)"""
    done = python("-c", program, tmp_path / "out")
    assert done.returncode == 0, done.stderr


def test_bench_times_users_who_generate_at_once(seen, tmp_path):
    split_to_folder(model := fused_decoder(), tmp_path / "out", 2)
    found = bench_folder(tmp_path / "out", model, sequences=8, max_batch=4, seconds=0)
    assert 0 < found.median_between_tokens <= found.p99_between_tokens
    assert found.tokens_per_second > 0 < found.time_to_first_token
    assert 1 < max(seen) <= 4
    assert "between tokens, 99th percentile" in bench_tables(found)


def test_bench_refuses_sequences_that_mean_nothing(refused, parts):
    assert "--sequences too" in refused("bench", parts, "--max-batch", 8)
    assert "Leave out --sequences" in refused("bench", parts, "--sequences", 8)
