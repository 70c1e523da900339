"""A sequence fills in what follows from its length, and refuses what contradicts that."""

import copy
import pickle

import numpy as np
import pytest

from onnxsplit import InputError, Pipeline, inspect_model, split_to_folder

from ..models.decoder import causal_decoder, fused_decoder, greedy_steps, step_feeds
from ..support import assert_same, default_session, normal, parse

PROMPT = [3, 1, 4, 1, 5, 9, 2]


def only(ids):
    return {"input_ids": np.int64([ids])}


@pytest.fixture(params=[fused_decoder, causal_decoder])
def decoder(request, tmp_path):
    split_to_folder(model := request.param(), tmp_path / "out", 2)
    return model, tmp_path / "out"


@pytest.mark.parametrize(("chunk", "max_batch"), [(None, None), (3, 4)])
@pytest.mark.filterwarnings("error")
def test_the_ids_are_a_whole_step(decoder, chunk, max_batch):
    model, folder = decoder
    with Pipeline(folder, max_batch=max_batch) as pipe, pipe.sequence(chunk=chunk) as sequence:
        steps = list(greedy_steps(model, PROMPT, 4))
        for ids, logits in steps:
            assert_same(logits, sequence.run(["logits"], {"input_ids": ids})[0], 1e-4)
        assert sequence.length == len(PROMPT) + 3
        sequence.rewind(len(PROMPT))
        assert_same(steps[1][1], sequence.run(["logits"], {"input_ids": steps[1][0]})[0], 1e-4)


def test_what_contradicts_the_length_is_refused_and_changes_nothing(decoder):
    with Pipeline(decoder[1]) as pipe, pipe.sequence() as sequence:
        sequence.run(["logits"], only(PROMPT))
        anew = step_feeds(pipe, [6], 0)
        for name in anew.keys() - {"input_ids"}:
            with pytest.raises(InputError, match=f"'{name}' .* the sequence has 7 tokens"):
                sequence.run(["logits"], only([6]) | {name: anew[name]})
        assert sequence.length == 7


def test_after_padding_nothing_is_filled_in(decoder):
    with Pipeline(decoder[1]) as pipe, pipe.sequence() as sequence:
        feeds = step_feeds(pipe, PROMPT, 0)
        feeds["attention_mask"][0, -1] = 0
        sequence.run(["logits"], feeds)
        with pytest.raises(InputError, match="cannot be filled in"):
            sequence.run(["logits"], only([6]))
        sequence.reset()
        assert sequence.run(["logits"], only([6]))[0].shape[1] == 1


def test_a_shared_prompts_presents_start_another_sequence(decoder):
    with Pipeline(decoder[1]) as pipe:
        pairs = {role.name: role.output for role in inspect_model(decoder[0]).roles.carried}
        caches = dict(zip(pairs, pipe.sequence().run([*pairs.values()], only(PROMPT)), strict=True))
        whole, sequence = pipe.sequence().run(["logits"], only([*PROMPT, 6, 5]))[0], pipe.sequence()
        assert_same(whole[:, -2:-1], sequence.run(["logits"], only([6]) | caches)[0], 1e-4)
        assert_same(whole[:, -1:], sequence.run(["logits"], only([5]))[0], 1e-4)


@pytest.mark.parametrize("chunk", [None, 2, 3])
@pytest.mark.parametrize("keep", [1, 3, 50])
def test_only_the_last_logits_are_kept_and_caches_stay_whole(tmp_path, chunk, keep):
    split_to_folder(fused_decoder(1), tmp_path / "out", 2, verify=False)
    with Pipeline(tmp_path / "out") as pipe:
        logits, *caches = pipe.sequence().run(None, only(PROMPT))
        kept = pipe.sequence(chunk=chunk, logits_to_keep=keep).run(None, only(PROMPT))
    assert_same([logits[:, -keep:], *caches], kept, 1e-4)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_sequence_cannot_be_copied(parts, duplicate):
    with Pipeline(parts) as pipe, pytest.raises(TypeError, match="cannot be copied"):
        duplicate(pipe.sequence())


def test_one_cache_of_a_pair_may_be_fed_after_a_rewind(tmp_path):
    split_to_folder(fused_decoder(1), tmp_path / "out", 1)
    with Pipeline(tmp_path / "out") as pipe, pipe.sequence() as sequence:
        expected = pipe.sequence().run(["logits"], only([1] * 11))[0][:, -1:]
        (key,) = sequence.run(["present_0_key"], only([1] * 100))
        sequence.rewind(10)
        feeds = only([1]) | {"past_0_key": key[:, :, :10].copy()}
        assert_same(expected, sequence.run(["logits"], feeds)[0], 1e-4)


def ring(place):
    """A cache of four rows, which the model writes round and round."""
    return parse(
        f"""g (int64[1,1] input_ids, int64{place} cache_position, float[1,4,8] past_key)
            => (float[1,1,8] logits, float[1,4,8] present_key) {{
            k = Gather(table, input_ids)  slot = Mod(cache_position, size)  rows = Expand(slot, row)
            present_key = ScatterElements<axis=1>(past_key, rows, k)
            t = Transpose<perm=[0,2,1]>(present_key)  s = MatMul(k, t)
            shown = LessOrEqual(slots, cache_position)  m = Where(shown, s, low)  p = Softmax(m)
            logits = MatMul(p, present_key) }}""",
        table=(20, 8),
        size=np.int64(4),
        row=np.int64([1, 1, 8]),
        slots=np.arange(4),
        low=np.float32(-1e9),
    )


@pytest.mark.parametrize("shape", [[1], [1, 1]])
def test_a_static_decoder_gets_its_place_and_is_not_rewound_once_it_has_wrapped(tmp_path, shape):
    split_to_folder(model := ring(shape), tmp_path / "out", 2)
    whole, cache = default_session(model), np.zeros((1, 4, 8), np.float32)
    with Pipeline(tmp_path / "out") as pipe, pipe.sequence() as sequence:
        for place, token in enumerate(PROMPT):
            feeds = only([token]) | {"cache_position": np.full(shape, place), "past_key": cache}
            logits, cache = whole.run(None, feeds)
            assert_same(logits, sequence.run(["logits"], only([token]))[0], 1e-5)
        with pytest.raises(InputError, match="has dropped earlier ones"):
            sequence.rewind(6)


def summing(state, renewed):
    """A state that is only added to, beside a cache."""
    return parse(
        f"""g (float[b,seq,8] x, float[b,past,8] past_key, float[b,1,8] "{state}")
            => (float[b,seq,8] y, float[b,all,8] present_key, float[b,1,8] "{renewed}") {{
            sums = CumSum(x, one)  y = Add(sums, "{state}")  sum = ReduceSum(x, axes)
            "{renewed}" = Add("{state}", sum)  present_key = Concat<axis=1>(past_key, y) }}""",
        one=np.int64(1),
        axes=np.int64([1]),
    )


def test_a_state_with_no_known_output_is_not_fed_again_in_silence(tmp_path):
    split_to_folder(summing("h0", "hn"), tmp_path / "out", 2)
    x, start = normal(1, 3, 8), {"h0": np.zeros((1, 1, 8), np.float32)}
    with Pipeline(tmp_path / "out") as pipe, pipe.sequence() as sequence:
        sequence.run(["y"], {"x": x} | start)
        with pytest.raises(InputError, match=r"--role.*state:output=hn"):
            sequence.run(["y"], {"x": x})
    for role, times in ("state:output=hn", 2), ("fixed", 1):
        with Pipeline(tmp_path / "out", roles={"h0": role}) as pipe, pipe.sequence() as sequence:
            sequence.run(["y"], {"x": x} | start)
            assert_same(times * x.sum(1), sequence.run(["y"], {"x": x})[0][:, -1], 1e-5)


def test_mambas_states_pair_up_by_their_names():
    role = inspect_model(summing("past_states.0.ssm", "present.0.ssm")).roles.inputs[-1]
    assert (role.kind, role.output) == ("state", "present.0.ssm")
