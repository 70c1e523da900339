"""The CUDA paths, with the real onnxruntime-gpu on `tests/tools/stand-in-cuda`: `.ci/run cuda`.

That shows placement, copies, streams and memory. Its kernels do nothing, so it shows no numbers.
"""

import ctypes
import gc
import json
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest

from onnxsplit import (
    CachedSequence,
    DeviceError,
    InfeasibleError,
    Pipeline,
    export_folder,
    load,
    optimum_session,
    plan_split,
    split_to_folder,
    verify_folder,
)
from onnxsplit.ort import sessions
from onnxsplit.ort.devices import CPU_PROVIDER, parse_device
from onnxsplit.split.cuts.memory import CUDA_CONTEXT

from ..models.attention import attention_twice, prepacked
from ..models.decoder import (
    HEAD_SIZE,
    HEADS,
    causal_decoder,
    fused_decoder,
    in_float16,
    step_feeds,
    tiny_decoder,
)
from ..models.large import Builder, fused_transformer
from ..run.crowd import decode_batches
from ..run.soak import WIDTH, copying_parts, feeds_for, soak
from ..run.test_under_load import FORK, PAST
from ..support import ROOT, held_up, normal, parse, python, saved, wait_until_idle

if "STAND_IN_SYNC_US" not in os.environ:
    pytest.skip("runs under `.ci/run cuda`", allow_module_level=True)

GPUS, HOST, MIB = [f"cuda:{k}" for k in range(4)], -1, 1 << 20
LAYER = 4 * MIB


@pytest.fixture(autouse=True)
def cuda():
    library = ctypes.CDLL("libcudart.so.13")
    for counter in (library.stand_in_used, library.stand_in_peak, library.stand_in_moved):
        counter.restype = ctypes.c_size_t
    library.reset = lambda mib=16000: library.stand_in_reset(ctypes.c_size_t(mib * MIB))
    gc.collect()
    library.reset()
    return library


def moved(cuda):
    places = range(HOST, 4)
    counts = {(a, b): cuda.stand_in_moved(a, b) for a in places for b in places if a != b}
    return {pair: count for pair, count in counts.items() if count}


def layers(count, path):
    body = " ".join(f"x{k + 1} = MatMul(x{k}, w{k})" for k in range(count))
    weights = {f"w{k}": normal(1024, 1024, seed=k) / 32 for k in range(count)}
    return saved(
        parse(f"g (float[b,1024] x0) => (float[b,1024] x{count}) {{ {body} }}", **weights), path
    )


def test_activations_go_from_gpu_to_gpu_and_each_holds_only_its_part(cuda, tmp_path):
    split_to_folder(layers(20, tmp_path / "m.onnx"), tmp_path / "out", 4, verify=False)
    before = [cuda.stand_in_used(k) for k in range(4)]
    with Pipeline(tmp_path / "out", GPUS) as pipe:
        held = [cuda.stand_in_used(k) - before[k] for k in range(4)]
        cuda.reset()
        pipe.run(None, {"x0": normal(3, 1024)})
    assert all(5 * LAYER <= each <= 5 * LAYER + 2 * MIB for each in held), held
    assert moved(cuda) == dict.fromkeys([(HOST, 0), (0, 1), (1, 2), (2, 3), (3, HOST)], 3 * 4096)


def test_caches_stay_where_they_are(cuda, tmp_path):
    split_to_folder(tiny_decoder(), tmp_path / "out", 4, verify=False)

    def moved_by_a_token(context):
        with Pipeline(tmp_path / "out", GPUS) as pipe, pipe.sequence() as sequence:
            sequence.run(["logits"], {"input_ids": np.ones((1, context), np.int64)})
            cuda.reset()
            sequence.run(["logits"], {"input_ids": np.ones((1, 1), np.int64)})
        return moved(cuda)

    assert moved_by_a_token(500) == moved_by_a_token(2) and 0 < sum(moved(cuda).values()) < 2000


@pytest.mark.filterwarnings("error")
def test_chunks_move_no_cache(cuda, tmp_path):
    split_to_folder(in_float16(fused_decoder()), tmp_path / "out", 3)

    def moved_by_a_prompt(chunk):
        with Pipeline(tmp_path / "out", GPUS[:3]) as pipe, pipe.sequence(chunk=chunk) as sequence:
            cuda.reset()
            sequence.run(["logits"], step_feeds(pipe, [1] * 400, 0))
        return sum(moved(cuda).values())

    earlier_masks = (100 + 200 + 300) * 8
    assert moved_by_a_prompt(100) <= 1.01 * moved_by_a_prompt(None) + earlier_masks


def step_together(pipe, sequences, lengths):
    with held_up(pipe):
        steps = [
            sequence.submit(["logits"], step_feeds(pipe, [1], lengths[sequence]))
            for sequence in sequences
        ]
    for sequence, step in zip(sequences, steps, strict=True):
        lengths[sequence] += step.result()[0].shape[1]


def prompted(pipe, lengths):
    sequences = {pipe.sequence(): length for length in lengths}
    for sequence, length in sequences.items():
        sequence.run(["logits"], step_feeds(pipe, [1] * length, 0))
    return sequences


@pytest.mark.parametrize("make", [lambda: in_float16(fused_decoder()), causal_decoder])
@pytest.mark.filterwarnings("error")
def test_no_cache_visits_the_host_as_sequences_join_grow_rewind_and_leave(
    cuda, tmp_path, make, monkeypatch
):
    split_to_folder(make(), tmp_path / "out", 2)
    seen = decode_batches(monkeypatch)
    with Pipeline(tmp_path / "out", GPUS[:2], max_batch=4) as pipe:
        lengths = prompted(pipe, [126, 100, 90, 80, 70, 110, 120, 95])
        everyone = list(lengths)
        cuda.reset()
        for some in (everyone, everyone[1:], everyone, everyone[::2], everyone):
            step_together(pipe, some, lengths)
            everyone[3].rewind(75)
            lengths[everyone[3]] = 75
        to_the_host = sum(count for (_, to), count in moved(cuda).items() if to == HOST)
    rows, smallest_cache = sum(seen), 70 * HEADS * HEAD_SIZE * 2
    assert rows > 30 and to_the_host - rows * 20 * 4 < smallest_cache  # beside the logits


def test_the_blocks_of_closed_sequences_are_given_back(cuda, tmp_path):
    split_to_folder(in_float16(fused_decoder()), tmp_path / "out", 1)
    with Pipeline(tmp_path / "out", GPUS[:1], max_batch=8) as pipe:
        lengths = prompted(pipe, [4000, *range(1, 8)])
        step_together(pipe, list(lengths), lengths)
        before, blocks = cuda.stand_in_used(0), 6 * 8 * 4096 * HEADS * HEAD_SIZE * 2
        for sequence in lengths:
            sequence.reset()
        wait_until_idle(pipe)
        assert cuda.stand_in_used(0) <= before - 0.99 * blocks


def test_a_long_sequence_holds_little_more_than_its_caches_and_gives_that_back(cuda, tmp_path):
    split_to_folder(in_float16(fused_decoder(layers=12)), tmp_path / "out", 1)
    before, caches = cuda.stand_in_used(0), 24 * 16_000 * HEADS * HEAD_SIZE * 2
    with Pipeline(tmp_path / "out", GPUS[:1]) as pipe:
        with pipe.sequence() as sequence:
            for past in range(0, 16_000, 250):
                sequence.run(["logits"], step_feeds(pipe, [1] * 250, past))
            held = cuda.stand_in_used(0)
        wait_until_idle(pipe)
        assert caches <= held - cuda.stand_in_used(0) <= 1.5 * caches
    gc.collect()
    assert cuda.stand_in_used(0) - before < caches / 10


def test_a_state_does_not_keep_the_one_before_it(cuda, tmp_path):
    model = parse(
        """g (float[b,seq,4] x, float[b,1024,1024] old)
        => (float[b,seq,4] y, float[b,1024,1024] new) { new = Neg(old)  y = Neg(x) }"""
    )
    split_to_folder(model, tmp_path / "out", 1, verify=False)
    before, gpu = cuda.stand_in_used(0), "cuda:0:arena_extend_strategy=kSameAsRequested"
    with Pipeline(tmp_path / "out", gpu) as pipe, pipe.sequence(states={"old": "new"}) as sequence:
        for _ in range(4):
            sequence.run(["y"], {"x": normal(1, 1, 4)})
        assert 8 * MIB <= cuda.stand_in_used(0) - before < 9 * MIB  # one read, and one written


def test_caches_of_a_node_that_fell_back_to_the_cpu_stay_on_the_host(cuda, tmp_path):
    split_to_folder(fused_decoder(), tmp_path / "out", 2)
    with Pipeline(tmp_path / "out", GPUS[:2]) as pipe, pipe.sequence() as sequence:
        sequence.run(["logits"], step_feeds(pipe, [1] * 500, 0))
        cuda.reset()
        sequence.run(["logits"], step_feeds(pipe, [1], 500))
    assert sum(moved(cuda).values()) < 500 * HEADS * HEAD_SIZE * 4  # one cache


@pytest.mark.parametrize("wanted", ["size", "present"])
def test_bfloat16_caches_are_rewound_and_fetched(tmp_path, wanted):
    model = parse(
        """g (bfloat16[b,s,8] x, bfloat16[b,p,8] past) => (int64[3] size, bfloat16[b,t,8] present) {
            rows = Flatten<axis=2>(x)  dims = Shape(x)  k = Reshape(rows, dims)
            present = Concat<axis=1>(past, k)  size = Shape(present) }"""
    )
    split_to_folder(model, tmp_path / "out", 1)
    with Pipeline(tmp_path / "out", GPUS[:1]) as pipe, pipe.sequence() as sequence:
        for tokens in (5, 1):
            sequence.run([wanted], {"x": np.ones((1, tokens, 8), ml_dtypes.bfloat16)})
        sequence.rewind(3)
        size, present = sequence.run(None, {"x": np.ones((1, 1, 8), ml_dtypes.bfloat16)})
    assert size.tolist() == list(present.shape) == [1, 4, 8]


def test_verification_turns_tf32_off_and_a_pipeline_leaves_it(chain, parts, monkeypatch):
    ort, settings = sessions.import_ort(), []

    def spy(*arguments, make=ort.InferenceSession, **options):
        made = make(*arguments, **options)
        settings.append(
            made.get_provider_options().get("CUDAExecutionProvider", {}).get("use_tf32")
        )
        return made

    monkeypatch.setattr(ort, "InferenceSession", spy)
    verify_folder(parts, providers="cuda")
    assert set(settings) - {None} == {"0"}
    Pipeline(parts, "cuda").close()
    assert settings[-1] == "1"


def test_threads_get_their_own_answers(tmp_path):
    def client(first):
        numbers = range(first, first + 500)
        return sum((pipe.run(["y"], feeds_for(n) | PAST)[0] == n).sum() for n in numbers)

    with Pipeline(copying_parts(tmp_path / "out"), GPUS) as pipe, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(client, range(0, 4000, 1000))) == [500 * WIDTH] * 4


def test_stages_work_at_the_same_time(tmp_path, monkeypatch):
    """Each stage, within its lock, waits until all four are at work."""
    all_at_work = threading.Barrier(4, timeout=60)
    with Pipeline(copying_parts(tmp_path / "out"), GPUS) as pipe:
        for index, stage in enumerate(pipe._engine.chain.stages):
            calls = iter(range(4))

            def meet(*arguments, run=stage._run_bound, calls=calls, at=3 - index):
                if next(calls) == at:
                    all_at_work.wait()
                return run(*arguments)

            monkeypatch.setattr(stage, "_run_bound", meet)
        assert len(list(pipe.map([feeds_for(1) | PAST] * 4))) == 4


@pytest.mark.parametrize("seed", range(2))
def test_a_soak(tmp_path, seed):
    assert soak(copying_parts(tmp_path / "out"), GPUS, seed) > 600


def test_a_forked_child_is_refused(tmp_path):
    said = python("-c", FORK, copying_parts(tmp_path / "out"), "cuda:1", 1, "idle", check=True)
    assert "does not survive a fork" in said.stdout and not said.stderr


def test_run_takes_a_model_of_three_gpus_size_through_one(cli, cuda, tmp_path):
    split_to_folder(layers(30, tmp_path / "m.onnx"), tmp_path / "out", 6, verify=False)
    (tmp_path / "samples").mkdir()
    for name in "ab":
        np.savez(f"samples/{name}.npz", x0=normal(3, 1024))
    cuda.reset(mib=(cuda.stand_in_used(0) + 10 * LAYER) // MIB)
    line = ["run", "out", "--inputs", "samples", "-o", "y", "--devices", "cuda:0"]
    assert "not enough memory" in cli(*line, "--micro-batch", 1)[2]  # which opens all parts
    gc.collect()
    assert cli(*line)[0] == 0 and np.load("y/b.npz")["x30"].shape == (3, 1024)


def test_the_exported_runner_needs_no_more_than_the_weights(tmp_path):
    split_to_folder(layers(34, tmp_path / "m.onnx"), tmp_path / "out", 2, verify=False)
    export_folder(tmp_path / "out", tmp_path / "gpus", [1, 2])
    np.savez(tmp_path / "x.npz", x0=normal(1, 1024))
    command = [tmp_path / "gpus/run.py", tmp_path / "x.npz", tmp_path / "y.npz"]
    enough, too_little = (
        python(*command, env=os.environ | {"STAND_IN_MIB": str(mib)}) for mib in (17 * 4 + 8, 60)
    )
    assert (enough.returncode, enough.stderr, too_little.returncode) == (0, "", 2)


def test_the_exported_runner_in_a_container_that_sees_one_gpu(tmp_path):
    split_to_folder(layers(2, tmp_path / "m.onnx"), tmp_path / "out", 2, verify=False)
    first, _ = export_folder(tmp_path / "out", tmp_path / "gpus", [2, 3])
    np.savez(tmp_path / "x.npz", x0=normal(1, 1024))
    command = [first / "run.py", tmp_path / "x.npz", tmp_path / "y.npz"]
    one_gpu = os.environ | {"STAND_IN_GPUS": "1"}
    refused = python(*command, env=one_gpu)
    assert refused.returncode == 2 and "--device-id" in refused.stderr
    assert "install" not in refused.stderr.lower()
    assert python(*command, "--device-id", "0", env=one_gpu).returncode == 0


def test_optimum_is_shown_a_cpu_while_the_parts_are_on_gpus(cuda, tmp_path):
    split_to_folder(layers(4, tmp_path / "m.onnx"), tmp_path / "out", 4, verify=False)
    with optimum_session(tmp_path / "out", GPUS) as session:
        cuda.reset()
        assert isinstance(session.run(None, {"x0": normal(3, 1024)})[0], np.ndarray)
        assert session.get_providers() == list(session.get_provider_options()) == [CPU_PROVIDER]
    assert (2, 3) in moved(cuda)


def test_a_model_too_large_for_one_gpu_is_not_proven_there_and_is_kept(cuda, tmp_path):
    """The stand-in's products are wrong, as a GPU's rounding may be, and nothing can show why."""
    path = layers(16, tmp_path / "m.onnx")
    cuda.reset(40)
    result = split_to_folder(path, tmp_path / "out", 4)
    check = result.verification.checks[-1]
    assert result.verification.passed and (check.name, check.status) == ("cuda", "not run")
    assert all(words in check.detail for words in ("not proven", " by ", "not enough memory"))


def test_timing_needs_room_for_one_part_only(cuda, tmp_path):
    path, profile = layers(16, tmp_path / "m.onnx"), tmp_path / "profile.json"
    cuda.reset(40)
    feeds = {"x0": normal(8, 1024)}
    plan = plan_split(
        path, 4, balance="time", providers="cuda", inputs=feeds, profile=profile, max_memory="530MB"
    )
    assert len(plan.parts) == 4 and json.loads(profile.read_text())["device"] == "cuda"


def test_timed_runs_of_an_inner_part_touch_no_host_memory(cuda, tmp_path, monkeypatch):
    copied = []

    def run_once(calls, seconds):
        cuda.reset()
        calls[0]()
        copied.append(moved(cuda))
        return [[1.0]]

    monkeypatch.setattr("onnxsplit.api.timer.time_alternately", run_once)
    plan_split(layers(3, tmp_path / "m.onnx"), 3, balance="time", providers="cuda")
    assert copied[:3] == [{(HOST, 0): 4096}, {}, {(0, HOST): 4096}]


def test_a_gpu_beyond_the_last_is_named_as_such(parts):
    with pytest.raises(DeviceError, match="has 4 GPUs, numbered from 0"):
        Pipeline(parts, "cuda:4")


def test_tensorrt_is_given_cuda_on_the_same_gpu(parts, monkeypatch):
    """TensorRT's libraries are not here, so only the request is seen."""
    asked, ort = [], sessions.import_ort()
    monkeypatch.setattr(
        ort, "InferenceSession", lambda *arguments, **_: asked.append(arguments[2]) or 1 / 0
    )
    with pytest.raises(RuntimeError):
        sessions.open_session(
            parts / "part-00.onnx", parse_device("TensorrtExecutionProvider:2"), sessions.Settings()
        )
    assert asked[0][1:] == [("CUDAExecutionProvider", {"device_id": "2"})]


def decoder_with_real_heads(folder, layers=4):
    """Llama 3's heads of 128 in groups of four, which XQA takes, but only a quarter as many."""
    fused_transformer(Builder(folder, "m", external=True), layers, False, (8, 2, 128), 256, 64)
    return folder / "m.onnx"


GENERATE = """
import sys, numpy as np, onnxsplit
with onnxsplit.Pipeline(sys.argv[1], sys.argv[2:]) as pipe, pipe.sequence() as sequence:
    for new, total in (5, 5), (1, 6):
        ids, mask = np.ones((1, new), np.int64), np.ones((1, total), np.int64)
        sequence.run(["logits"], {"input_ids": ids, "attention_mask": mask})
"""
ATTEND = """
import sys, numpy as np, onnxsplit
onnxsplit.Pipeline(sys.argv[1], sys.argv[2:]).run(None, {"x0": np.ones((1, 300, 512), np.float32)})
"""


class TestKernelsThatWorkOnOneGpu:
    """A kernel's request lasts as long as its process, so each case has its own."""

    def test_a_decoder_generates_on_several_gpus_unless_the_caller_insists_on_xqa(self, tmp_path):
        split_to_folder(decoder_with_real_heads(tmp_path), tmp_path / "out", 4, verify=False)
        command, insisting = (
            ["-c", GENERATE, tmp_path / "out"],
            os.environ | {"ORT_ENABLE_XQA": "1"},
        )
        assert python(*command, *GPUS[::-1]).returncode == 0
        assert "on cuda:1 failed" in python(*command, *GPUS, env=insisting).stderr

    def test_verification_takes_steps_over_all_gpus(self, tmp_path):
        command = ["-m", "onnxsplit", decoder_with_real_heads(tmp_path), "-n", 4, "--json", "-o"]
        checks = json.loads(python(*command, tmp_path / "out").stdout)["verification"]["checks"]
        assert [check["status"] for check in checks] == ["passed"] * 4
        assert "over 4 GPUs" in checks[2]["detail"] and "steps passed" in checks[2]["detail"]
        failed = python(*command, tmp_path / "again", env=os.environ | {"ORT_ENABLE_XQA": "1"})
        assert failed.returncode == 1 and "in step 2 of a sequence" in " ".join(
            failed.stderr.split()
        )

    def test_wide_heads_run_on_several_gpus_in_a_pipeline_and_in_the_runner(self, tmp_path):
        split_to_folder(attention_twice(128), tmp_path / "out", 2, verify=False)
        export_folder(tmp_path / "out", tmp_path / "gpus", [1, 2])
        np.savez(tmp_path / "x.npz", x0=normal(1, 300, 512))
        insisting = os.environ | {"ORT_DISABLE_MEMORY_EFFICIENT_ATTENTION": "0"}
        for command in (
            ["-c", ATTEND, tmp_path / "out", *GPUS[:2]],
            [tmp_path / "gpus/run.py", tmp_path / "x.npz", tmp_path / "y.npz"],
        ):
            assert python(*command).returncode == 0
            assert python(*command, env=insisting).returncode
        tritons = [f"cuda:{gpu}:sdpa_kernel={mask}" for gpu, mask in ((0, 27), (1, 25))]
        assert python("-c", ATTEND, tmp_path / "out", *tritons, env=insisting).returncode == 0


def test_weights_packed_for_cuda_are_checked_and_run_there(tmp_path):
    verdict = split_to_folder(prepacked(), tmp_path / "out", 2).verification
    assert [check.status for check in verdict.checks] == ["passed", "not run", "passed"]
    feeds = {"x0": np.ones((1, 2, 256), np.float16)}
    with Pipeline(tmp_path / "out", GPUS[:2]) as pipe:
        assert pipe.run(None, feeds)[0].shape == (1, 2, 256)
    export_folder(tmp_path / "out", tmp_path / "gpus", [0, 1])
    np.savez(tmp_path / "x.npz", **feeds)
    python(tmp_path / "gpus/run.py", tmp_path / "x.npz", tmp_path / "y.npz", check=True)


def test_a_convolution_with_channels_last_gets_as_far_as_cudnn(tmp_path):
    """Its kernel needs prepacking. The stand-in has no cuDNN, so that is all that it can show."""
    model = parse(
        """g (float16[b,8,8,4] x) => (float16[b,6,6,2] y) {
            a = com.microsoft.NhwcConv(x, w)  y = Neg(a) }""",
        '"": 17, "com.microsoft": 1',
        w=np.float16(normal(2, 3, 3, 4)),
    )
    said = split_to_folder(model, tmp_path / "out", 2).verification.checks[2].detail
    assert "cudnn" in said.lower() and "channels" not in said


def test_a_sequence_that_goes_wrong_on_gpus_fails(tmp_path, monkeypatch):
    """These parts only copy, so the stand-in gets their numbers right."""
    model = parse(
        """g (float[1,8] x, float[1,8] state) => (float[1,8] y, float[1,8] new_state) {
            y = Identity(state)  new_state = Identity(x) }"""
    )
    split_to_folder(
        model, tmp_path / "out", 1, verify=False, roles={"state": "state:output=new_state"}
    )
    run = CachedSequence.run

    def off_on_gpus(sequence, *arguments):
        is_on_the_cpu = sequence._engine.chain.stages[0].device.is_cpu
        return [value + (not is_on_the_cpu) * np.float32(9) for value in run(sequence, *arguments)]

    monkeypatch.setattr(CachedSequence, "run", off_on_gpus)
    check = verify_folder(tmp_path / "out", model).checks[2]
    assert check.status == "failed" and "steps failed" in check.detail, check


STATE = {"state_in": "state:output=state_out", "x0": "data:tokens=1"}


def in_bfloat16(layers):
    """A model with a state that the CPU cannot run, with 2 MiB in each layer.

    Its outputs are copies, since the stand-in's kernels write nothing.
    """
    body = " ".join(f"x{k + 1} = MatMul(x{k}, w{k})" for k in range(layers))
    return parse(
        f"""g (bfloat16[batch,seq,1024] x0, bfloat16[batch,1,1024] state_in)
            => (bfloat16[batch,seq,1024] y, bfloat16[batch,1,1024] state_out) {{
            {body}  sizes = Shape(x{layers})  y = Reshape(x0, sizes)
            state_out = Identity(state_in) }}""",
        **{f"w{k}": normal(1024, 1024, seed=k).astype(ml_dtypes.bfloat16) for k in range(layers)},
    )


def test_a_model_that_the_cpu_cannot_run_is_checked_on_cuda_with_its_steps(tmp_path):
    verdict = split_to_folder(in_bfloat16(4), tmp_path / "out", 2, roles=STATE).verification
    assert [check.status for check in verdict.checks] == ["passed", "not run", "passed", "passed"]
    assert verdict.checks[-1].detail.startswith("on cuda, 5+1+1 tokens")


def test_the_parts_still_run_if_such_a_model_fits_no_gpu(cuda, tmp_path):
    cuda.reset(max(map(cuda.stand_in_used, range(4))) // MIB + 30)
    verdict = split_to_folder(in_bfloat16(24), tmp_path / "out", 4, roles=STATE).verification
    said = verdict.checks[2].detail
    assert not (verdict.passed or verdict.failed) and cuda.stand_in_peak(3) > 12 * MIB
    assert all(words in said for words in ("the parts run", "not enough memory", "steps passed"))


def test_a_gpu_that_is_full_fails_no_split(cuda, tmp_path):
    path = layers(4, tmp_path / "m.onnx")
    with Pipeline(split_to_folder(path, tmp_path / "all", 1, verify=False).files[-1], "cuda:1"):
        cuda.reset(cuda.stand_in_used(1) // MIB + 6)
        verdict = split_to_folder(path, tmp_path / "out", 2).verification
    assert verdict.passed and "on cuda:1: not enough memory" in verdict.checks[2].detail


def workers():
    return {thread for thread in threading.enumerate() if thread.name == "onnxsplit"}


def test_workers_last_while_a_pipeline_is_open_and_no_longer(tmp_path):
    parts, feeds = copying_parts(tmp_path / "out"), feeds_for(1) | PAST
    with Pipeline(parts, GPUS) as pipe:
        list(pipe.map([feeds]))
        first = workers()
        next(iter(first)).join(0.3)
        list(pipe.map([feeds]))
        assert workers() == first and len(first) == 4
    assert not workers()
    Pipeline(parts, GPUS).submit(feeds).result()
    gc.collect()
    for thread in workers():
        thread.join(60)
    assert not workers()


def test_a_program_ends_though_its_pipeline_is_open(tmp_path):
    split_to_folder(layers(2, tmp_path / "m.onnx"), tmp_path / "out", 2, verify=False)
    program = """import sys, numpy, onnxsplit
pipe = onnxsplit.Pipeline(sys.argv[1], "cuda")
pipe.submit({"x0": numpy.ones((1, 1024), "f")}).result()"""
    assert python("-c", program, tmp_path / "out").returncode == 0


def test_memory_is_estimated_for_cuda_where_it_works(tmp_path):
    path = layers(2, tmp_path / "m.onnx")
    default, cpu = plan_split(path, 2), plan_split(path, 2, providers="cpu")
    assert "estimated for CUDA" in str(default) and "estimated for the CPU" in str(cpu)
    assert default.parts[0].memory > CUDA_CONTEXT > cpu.parts[0].memory


@pytest.mark.parametrize(("name", "least"), [("llama", 0.7), ("llama_int4", 0.6)])
def test_layers_of_llama_3_keep_to_their_estimate(tmp_path, name, least):
    """The stand-in has no context, so that allowance is taken off.

    A part of one int4 layer is mostly arena, which is known only within a factor of two.
    """
    model, parts = tmp_path / f"{name}.onnx", tmp_path / "parts"
    fused_transformer(Builder(tmp_path, name, external=True), 4, name != "llama", vocabulary=8000)
    split_to_folder(model, parts, 4, verify=False)
    said = python(ROOT / "scripts/benchmark_large.py", "gpus", model, parts, check=True).stdout
    figures = re.findall(r"estimate (\d+) MB, peak (\d+) MB", said)
    shares = [int(peak) / (int(estimate) - CUDA_CONTEXT / 1e6) for estimate, peak in figures]
    assert len(shares) == 4 and all(least <= share <= 1.05 for share in shares), said
    shutil.rmtree(tmp_path)


@contextmanager
def with_free(cuda, *mib):
    """Leave each GPU some MiB beyond the allowance for a context. None leaves it nearly full."""
    cuda.reset(1000)
    taken = []
    for gpu, left in enumerate(mib):
        free = MIB if left is None else int(CUDA_CONTEXT) + left * MIB
        cuda.cudaSetDevice(gpu)
        taken.append(pointer := ctypes.c_void_p())
        cuda.cudaMalloc(
            ctypes.byref(pointer), ctypes.c_size_t(1000 * MIB - cuda.stand_in_used(gpu) - free)
        )
    cuda.cudaSetDevice(0)
    before = list(map(cuda.stand_in_used, range(4)))
    try:
        yield lambda: [(cuda.stand_in_used(gpu) - before[gpu]) // LAYER for gpu in range(4)]
    finally:
        for pointer in taken:
            cuda.cudaFree(pointer)


@pytest.mark.parametrize(
    ("free", "options", "held"),
    [
        ((200, 100, 200, 100), {}, [4, 2, 4, 2]),
        ((100, None, 100, 100), {}, [4, 0, 4, 4]),
        ((17, 5, 17, 13), {}, [4, 1, 4, 3]),
        ((100, 1, 100, None), {}, [6, 0, 6, 0]),
        ((100, 90, 100, 90), {"n_parts": 2}, [6, 0, 6, 0]),
        ((100, 100, 100, 100), {"devices": ["cuda:3", "cuda:1"]}, [0, 6, 0, 6]),
        ((29, 100, 100, 100), {"devices": ["cuda:0", "cpu"]}, [7, 0, 0, 0]),
        ((29, 100, 100, 100), {"devices": ["cpu", "cuda:0"]}, [7, 0, 0, 0]),
        ((100, 100, 100, 100), {"devices": ["cuda:0", "cpu"]}, [11, 0, 0, 0]),
        ((33, 100, 100, 100), {"fill": True}, [8, 4, 0, 0]),
        ((29, 100, 100, 100), {"devices": ["cpu", "cuda:0"], "fill": True}, [7, 0, 0, 0]),
        ((100, 100, 100, 100), {"providers": "cpu"}, [3, 3, 3, 3]),
        ((20, 100, 9, 9), {"devices": GPUS[:2], "max_memory": "2GB"}, [2, 10, 0, 0]),
        (
            (29, 9, 9, 9),
            {"devices": ["cuda:0", "cpu"], "max_memory": ["2GB", "30MB"]},
            [7, 0, 0, 0],
        ),
        ((20, 20, 20, 20), {"max_size": "10MB"}, [4, 2, 4, 2]),
        ((100, 10, 9, 9), {"devices": GPUS[:2], "unsupported": "Erf"}, [10, 2, 0, 0]),
        ((100, 100, 100, 100), {"unsupported": "Erf", "max_parts": 2}, [6, 6, 0, 0]),
        ((26, 9, 9, 9), {"devices": ["cuda:0", "cpu"], "unsupported": "Erf"}, [6, 0, 0, 0]),
    ],
)
def test_load_follows_the_free_memory(cuda, tmp_path, free, options, held):
    path = layers(12, tmp_path / "m.onnx")
    with with_free(cuda, *free) as layers_held, load(path, **options) as pipe:
        assert layers_held() == held
        assert pipe.run(None, {"x0": normal(2, 1024)})[0].shape == (2, 1024)


def test_a_single_node_that_can_be_divided_gets_all_gpus(cuda, tmp_path):
    model = parse("g (float[n,1024] x) => (float[n,12288] y) { y = MatMul(x, w) }", w=(1024, 12288))
    with with_free(cuda, 30, 30, 30, 30), load(model, slice=True) as pipe:
        assert len(pipe.plan.parts) == 4


def test_load_and_auto_say_how_much_is_lacking(cuda, cli, tmp_path):
    path = layers(12, tmp_path / "m.onnx")
    with with_free(cuda, 8, 8, 8, 8):
        with pytest.raises(InfeasibleError, match=r'needs 1\d\.\d MB more.*"cpu" takes'):
            load(path)
        status, _, error = cli(path, "--max-memory", "auto")
        assert status == 2 and "MB more" in error
    with with_free(cuda, 100, None, 100, None):
        assert (
            "are for cuda:0 (605 MB free), cuda:2"
            in cli(path, "--max-memory", "auto", "--dry-run")[1]
        )
