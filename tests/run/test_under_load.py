"""`Pipeline` with callbacks, other threads, refilled feeds and forks."""

import array
import os
import threading

import numpy as np
import onnxruntime
import pytest

from onnxsplit import InputError, Pipeline, RunError

from ..support import held_up, python
from .soak import WIDTH, copying_parts, feeds_for, soak

PAST = {"past_x": np.zeros((1, 1), np.float32)}
FORK = """
import os, signal, sys, threading, numpy as np, onnxsplit
pipe = onnxsplit.Pipeline(sys.argv[1], sys.argv[2], int(sys.argv[3]))
feeds = {"x": np.ones((1, 4), "f"), "shape": [2, 2], "past_x": [[0.0]]}
stop = threading.Event()
def keep_busy():
    while pipe.submit(feeds).result() and sys.argv[4] == "busy" and not stop.is_set():
        pass
(thread := threading.Thread(target=keep_busy)).start()
thread.join(0.1)
if not (child := os.fork()):
    signal.alarm(60)
    try:
        print(pipe.submit(feeds).result()[0].sum() + pipe.run(None, feeds)[0].sum())
    except onnxsplit.RunError as error:
        print(error)
    pipe.close()
    sys.stdout.flush()
    sys.exit(0) if sys.argv[2] == "cpu" else os._exit(0)
stop.set()
sys.exit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.fixture
def folder(tmp_path):
    return copying_parts(tmp_path / "copying")


@pytest.mark.parametrize("seed", range(3))
def test_a_soak(folder, seed):
    assert soak(folder, "cpu", seed) > 600


def test_feeds_of_any_type_may_be_refilled(folder):
    row, values = array.array("d", [0] * WIDTH), np.zeros((1, WIDTH), np.float32)
    holders = [[row], (row,), memoryview(values), onnxruntime.OrtValue.ortvalue_from_numpy(values)]
    with Pipeline(folder) as pipe:
        with held_up(pipe):  # nothing starts before all is refilled
            futures = [pipe.submit(feeds_for(0) | PAST | {"x": each}) for each in holders]
            row[0] = values[0, 0] = 1
        assert not any(future.result()[0].any() for future in futures)
        ragged = pipe.submit(feeds_for(0) | PAST | {"x": [[1], [1, 2]]})
        assert isinstance(ragged.exception(), InputError)


def test_closing_waits_for_a_run_in_another_thread(folder, monkeypatch):
    pipe, inside, results = Pipeline(folder), threading.Event(), []
    first = pipe._engine.chain.stages[0]
    run = first.run

    def run_slowly(*arguments, **options):
        inside.set()
        while not pipe._engine.scheduler.closed:
            inside.wait()
        return run(*arguments, **options)

    monkeypatch.setattr(first, "run", run_slowly)
    thread = threading.Thread(target=lambda: results.append(pipe.run(["y"], feeds_for(7) | PAST)))
    thread.start()
    inside.wait()
    pipe.close()
    thread.join()
    assert results[0][0][0, 0] == 7
    with pytest.raises(RunError, match="closed"):
        pipe.submit(feeds_for(7) | PAST)


def test_a_map_gives_what_it_submitted_before_the_pipeline_closed(folder):
    def closing_after_two(pipe):
        yield from (feeds_for(number) | PAST for number in range(2))
        pipe.close()
        yield feeds_for(2) | PAST

    pipe, answers = Pipeline(folder), []
    with pytest.raises(RunError, match="closed"):
        for outputs in pipe.map(closing_after_two(pipe)):
            answers.append(outputs[0][0, 0])
    assert answers == [0, 1]


def test_a_map_waits_for_no_other_requests_callback(folder):
    mapped = threading.Event()
    with Pipeline(folder) as pipe:
        with held_up(pipe):
            pipe.submit(feeds_for(1) | PAST).add_done_callback(lambda _: mapped.wait())
        assert len(list(pipe.map([feeds_for(2) | PAST] * 3))) == 3
        mapped.set()


def test_requests_in_the_backlog_can_be_cancelled(folder):
    with Pipeline(folder) as pipe, held_up(pipe):
        futures = [
            pipe.submit(feeds_for(n) | PAST) for n in range(pipe._engine.scheduler.requests.room)
        ]
        assert futures[-1].cancel() and futures[-2].cancel()
    assert futures[0].result(0) and futures[-3].result(0)


def test_callbacks_may_close_the_pipeline(folder):
    pipe, closed = Pipeline(folder), threading.Semaphore(0)
    with held_up(pipe):
        for number in range(3):
            future = pipe.submit(feeds_for(number) | PAST)
            future.add_done_callback(lambda _: (pipe.close(), closed.release()))
    assert all(closed.acquire(timeout=60) for _ in range(3))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("threads", "parent"), [(1, "idle"), (1, "busy"), (2, "idle"), (2, "busy")]
)
def test_a_forked_child_can_use_the_pipeline_and_exit(folder, threads, parent):
    assert python("-c", FORK, folder, "cpu", threads, parent, check=True).stdout == "8.0\n"
