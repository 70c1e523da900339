"""Micro-batches, `arun`, and the controls and read methods of a session."""

import asyncio

import numpy as np
import onnxruntime
import pytest

from onnxsplit import InputError, Pipeline, RunError, bench_folder, demo_model, split_to_folder

from ..support import assert_same, held_up, normal, parse, session


def folder_of(model, tmp_path):
    split_to_folder(model, tmp_path / "out", 2, verify=False)
    return tmp_path / "out"


def rows_seen(pipe, monkeypatch):
    seen, stage = [], pipe._engine.chain.stages[0]
    run = stage.run
    monkeypatch.setattr(
        stage, "run", lambda inputs, call: seen.append(len(inputs["x"])) or run(inputs, call)
    )
    return seen


@pytest.mark.parametrize("batch", ["batch", "N", "?"])
def test_inputs_and_outputs_carry_the_batch_on_any_axis_or_on_none(batch, tmp_path, monkeypatch):
    state = f"3,{batch}" if batch != "?" else "3,1"
    model = parse(
        f"""g (float[{batch},8] x, float[{state}] h, float[8] bias)
            => (float[?,8] y, float[?,?] t, float[8] same, int64[?] label) {{
            a = MatMul(x, w)  y = Add(a, bias)  same = Neg(bias)  c = Transpose(y)  m = MatMul(v, h)
            t = Add(c, m)  label = ArgMax<axis=1, keepdims=0>(y) }}""",
        w=(8, 8),
        v=(8, 3),
    )
    with Pipeline(folder_of(model, tmp_path), micro_batch=2) as pipe:
        seen = rows_seen(pipe, monkeypatch)
        for rows in (5, 7, 2):
            feeds = {
                "x": normal(rows, 8),
                "h": normal(3, 1 if batch == "?" else rows),
                "bias": normal(8),
            }
            assert_same(session(model).run(None, feeds), pipe.run(None, feeds), 1e-5)
    assert seen[:3] == [3, 2, 1] and sorted(seen[3:]) == [1, 1, 2, 2, 2, 2, 2, 2]  # after a trial


@pytest.mark.parametrize(
    "mixing",
    [
        "m = ReduceMean(a, zero)  y = Sub(a, m)",
        "q, s, z = DynamicQuantizeLinear(a)  y = DequantizeLinear(q, s, z)",
        "y = ReduceMax(a, zero)",
    ],
)
def test_rows_that_affect_each_other_run_whole_and_other_outputs_do_not(
    mixing, tmp_path, monkeypatch
):
    text = f"g (float[N,8] x) => (float[?,8] a, float[?,8] y) {{ a = MatMul(x, w)  {mixing} }}"
    model = parse(text, w=(8, 8), zero=np.int64([0]))
    with Pipeline(folder_of(model, tmp_path), micro_batch=1) as pipe:
        feeds = {"x": normal(4, 8)}
        with pytest.warns(RuntimeWarning, match=r"'y' is not proven: \w+ '\w' .* the rows"):
            assert_same(session(model).run(None, feeds), pipe.run(None, feeds), 1e-5)
        seen = rows_seen(pipe, monkeypatch)
        assert pipe.run(["a"], feeds)[0].shape == (4, 8) and seen == [1] * 4


def test_a_batch_of_equal_rows_is_run_whole_only_the_first_time(tmp_path, monkeypatch):
    model = parse("g (float[N,8] x) => (float[N,8] y) { a = MatMul(x, w)  y = Abs(a) }", w=(8, 8))
    with Pipeline(folder_of(model, tmp_path), micro_batch=1) as pipe:
        pipe.run(None, feeds := {"x": np.zeros((3, 8), np.float32)})
        seen = rows_seen(pipe, monkeypatch)
        assert not pipe.run(None, feeds)[0].any() and seen == [1, 1, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("documents", [2, 3])
def test_an_input_without_rows_is_given_whole_whatever_its_size(tmp_path, documents):
    model = parse(
        """g (float[n,2] x, float[m,2] docs) => (float[n,2] y) {
            t = Transpose(docs)  s = MatMul(x, t)  y = MatMul(s, docs) }"""
    )
    with Pipeline(folder_of(model, tmp_path), micro_batch=1) as pipe:
        feeds = {"x": normal(2, 2), "docs": normal(documents, 2, seed=1)}
        assert_same(session(model).run(["y"], feeds), pipe.run(["y"], feeds), 1e-5)


@pytest.mark.filterwarnings("error")
def test_one_row_is_broadcast_to_each_micro_batch(tmp_path, monkeypatch):
    model = parse("g (float[b,2] x, float[b,2] z) => (float[b,2] y) { a = Neg(x)  y = Add(a, z) }")
    with Pipeline(folder_of(model, tmp_path), micro_batch=2) as pipe:
        feeds, seen = {"x": normal(4, 2), "z": normal(1, 2)}, rows_seen(pipe, monkeypatch)
        assert_same(session(model).run(None, feeds), pipe.run(None, feeds))
    assert seen[-2:] == [2, 2]


def test_a_static_batch_cannot_be_divided(tmp_path):
    model = parse("g (float[4,8] x) => (float[4,8] y) { a = Neg(x)  y = Abs(a) }")
    with pytest.raises(InputError, match="no input of the model has a free batch"):
        Pipeline(folder_of(model, tmp_path), micro_batch=1)


def test_arun_leaves_the_loop_free_while_the_pipeline_is_full(parts, chain):
    async def serve(pipe):
        with held_up(pipe):  # so none can finish before the loop goes on
            tasks = [
                asyncio.create_task(pipe.arun(["y"], {"x": normal(n, 32)})) for n in range(1, 31)
            ]
            await asyncio.sleep(0)
            tasks[-1].cancel()
        with pytest.raises(RunError):
            await pipe.arun(None, {"x": normal(2, 5)})
        return await asyncio.gather(*tasks[:-1])

    with Pipeline(parts) as pipe:
        results = asyncio.run(serve(pipe))
    assert_same(
        [session(chain).run(None, {"x": normal(n, 32)}) for n in range(1, 30)], results, 1e-4
    )


def test_each_stage_has_its_own_threads_and_the_callers_options(parts):
    threads = []

    def customise(options):
        threads.append(options.intra_op_num_threads)
        options.logid = "mine"

    stop = onnxruntime.RunOptions()
    stop.terminate = True
    with Pipeline(parts, threads=[1, 2, 1, 3], session_options=customise) as pipe:
        assert threads == [1, 2, 1, 3] and pipe.get_session_options().logid == "mine"
        with pytest.raises(RunError, match="terminate"):
            pipe.run(None, {"x": normal(2, 32)}, stop)
    with pytest.raises(InputError, match="2 numbers for 4 parts"):
        Pipeline(parts, threads=[1, 2])


def test_it_answers_every_read_method_as_the_models_session_does(tmp_path):
    model = parse(
        "g (float[N,8] x, float[8] w) => (float[N,8] y) { a = Add(x, w)  y = Abs(a) }", w=(8,)
    )
    model.metadata_props.add(key="task", value="none")
    whole = session(model)
    with Pipeline(folder_of(model, tmp_path)) as pipe:
        assert {name for name in dir(whole) if name.startswith("get_")} <= set(dir(pipe))
        assert [port.name for port in pipe.get_overridable_initializers()] == ["w"]
        assert pipe.get_modelmeta().custom_metadata_map == {"task": "none"}
        assert pipe.get_providers() == whole.get_providers()
        assert pipe.get_provider_options() == whole.get_provider_options()
        if hasattr(whole, "get_input_memory_infos"):
            assert len(pipe.get_input_memory_infos()) == len(pipe.get_output_memory_infos()) == 1


def test_bench_measures_micro_batches(cli, tmp_path):
    folder = folder_of(demo_model(), tmp_path)
    found = bench_folder(
        folder, demo_model(), dims={"batch": 4}, threads=[1, 1], micro_batch=1, seconds=0
    )
    assert found.latency > 0 and found.model_latency > 0


@pytest.mark.parametrize(("rows", "sizes"), [(9, [3, 3, 3]), (10, [4, 3, 3]), (5, [3, 2])])
def test_micro_batches_are_as_equal_as_they_can_be(tmp_path, rows, sizes):
    model = parse("g (float[batch,4] x) => (float[batch,4] y) { a = Neg(x)  y = Abs(a) }")
    split_to_folder(model, tmp_path / "out", 2)
    with Pipeline(tmp_path / "out", micro_batch=4) as pipe:
        seen, stage = [], pipe._engine.chain.stages[0]
        run = stage.run
        stage.run = lambda inputs, call: seen.append(len(inputs["x"])) or run(inputs, call)
        pipe.run(None, {"x": normal(rows, 4)})
    assert seen == sizes
