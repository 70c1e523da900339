"""`Pipeline` on the CPU: order, failures, threads and memory."""

import _thread
import gc
import itertools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from onnxsplit import DeviceError, InputError, Pipeline, RunError, split_to_folder
from onnxsplit.folder.manifest import open_folder
from onnxsplit.run.placement import open_chain

from ..models.decoder import greedy_steps, tiny_decoder
from ..support import assert_same, feeds_of, normal, parse, python, session


def stage_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("onnxsplit")]


@pytest.fixture
def lookup(tmp_path):
    """Three parts that give `2 * x + ids`; the middle one fails on an id past 9."""
    model = parse(
        """g (float[N] x, int64[1] ids) => (float[N] y) {
            twice = Add(x, x)  row = Gather(table, ids)  sum = Add(twice, row)  y = Abs(sum) }""",
        table=np.arange(10, dtype=np.float32),
    )
    split_to_folder(model, tmp_path / "lookup", cut_points=["twice", "sum"], verify=False)
    with Pipeline(tmp_path / "lookup", threads=1) as pipe:
        yield pipe
    assert not stage_threads()


def request(x, index=1, size=1):
    return {"x": np.full(size, x, np.float32), "ids": np.array([index])}


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory in use from /proc")
def test_ten_thousand_requests_from_four_threads_come_back_right_and_are_not_kept(lookup):
    def client(first, count):
        numbers = range(first, first + count)
        outputs = lookup.map(request(number, size=25_000) for number in numbers)
        assert [float(y[-1]) for (y,) in outputs] == [2 * number + 1 for number in numbers]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client, range(4), [200] * 4))
        before = resident_bytes()
        list(pool.map(client, range(0, 10_000, 2500), [2500] * 4))
    assert resident_bytes() - before < 100e6  # a leak of one tensor a request would be 1 GB


def test_a_failure_names_its_part_and_later_requests_still_run(lookup):
    with pytest.raises(RunError, match=r"part-01\.onnx"):
        lookup.run(None, request(1, index=99))
    futures = [lookup.submit(feeds) for feeds in (request(1), request(1, 99), {}, request(2))]
    assert isinstance(futures[1].exception(), RunError)
    assert isinstance(futures[2].exception(), InputError)
    assert [futures[0].result(), futures[3].result()] == [[3], [5]]
    outputs = lookup.map([request(1), request(1, 99), request(2)])
    assert next(outputs) == [3]
    with pytest.raises(RunError, match=r"part-01\.onnx"):
        next(outputs)
    assert lookup.run(["y"], request(3)) == [7]


def test_an_abandoned_map_reads_little_ahead_and_leaves_no_thread(lookup):
    taken = itertools.count()
    for _ in lookup.map(request(number) for number in taken):
        break
    assert next(taken) <= 8 and not stage_threads()


def test_ctrl_c_leaves_no_thread(lookup):
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt), lookup:
        for _ in lookup.map(request(number) for number in itertools.count()):
            pass
    assert not stage_threads()


def test_close_finishes_what_was_submitted(lookup):
    futures = [lookup.submit(request(number)) for number in range(20)]
    lookup.close()
    assert [future.result(0) for future in futures] == [[2 * k + 1] for k in range(20)]
    with pytest.raises(RunError, match="closed"):
        lookup.run(None, request(1))


def test_a_caller_may_refill_its_arrays_and_keep_its_results(lookup):
    feeds = request(0)

    def refilled():
        for number in range(50):
            feeds["x"][:] = number
            yield feeds

    assert list(lookup.map(refilled())) == [[2 * number + 1] for number in range(50)]


def test_lists_and_strided_arrays_are_fed_like_arrays(lookup):
    (y,) = lookup.run(None, {"x": np.arange(6, dtype=np.float32)[::2], "ids": [3]})
    assert y.tolist() == [3, 7, 11]


def test_wrong_names_are_refused(lookup):
    with pytest.raises(InputError, match="Did you mean 'ids'"):
        lookup.run(None, {"id": [1], **request(1)})
    with pytest.raises(InputError, match="no output 'total'"):
        lookup.run(["total"], request(1))


def test_a_value_is_dropped_after_its_last_reader(awkward, tmp_path):
    path = awkward("unet_skips")
    plan = split_to_folder(path, tmp_path / "out", 4, verify=False).plan
    chain = open_chain(*open_folder(tmp_path / "out"), None, 1)
    held = chain.request(None, feeds_of(path))
    for index, boundary in enumerate([*plan.boundaries, ["y"]]):
        chain.advance(index, held)
        assert set(held.values) == set(boundary)
        assert {type(value).__name__ for value in held.values.values()} == {"OrtValue"}


def test_a_type_that_numpy_lacks_crosses_a_cut(tmp_path):
    model = parse("g (float[N] x) => (float[N] y) { half = Cast<to=16>(x)  y = Cast<to=1>(half) }")
    split_to_folder(model, tmp_path / "out", 2)
    with Pipeline(tmp_path / "out") as pipe:
        assert_same(session(model).run(None, {"x": normal(9)}), pipe.run(None, {"x": normal(9)}))


def test_a_device_that_is_not_there_is_an_error(parts):
    for device in ("cuda:99", ("NoSuchExecutionProvider", {})):
        with pytest.raises(DeviceError, match="not available"):
            Pipeline(parts, ["cpu", device])
    with pytest.raises(InputError, match="5 devices given for 4 parts"):
        Pipeline(parts, ["cpu"] * 5)


def test_a_pipeline_does_not_import_onnx(parts):
    code = "import sys, onnxsplit; onnxsplit.Pipeline(sys.argv[1]); print('onnx' in sys.modules)"
    assert python("-c", code, parts, check=True).stdout == "False\n"


class TestSequence:
    @pytest.fixture
    def folder(self, tmp_path):
        # With that strategy, later parts take the first cache to measure it.
        result = split_to_folder(tiny_decoder(), tmp_path / "decoder", 4, strategy="single")
        assert result.verification.passed
        return tmp_path / "decoder"

    def test_the_manifest_marks_caches_and_shape_readers(self, folder):
        manifest = json.loads((folder / "manifest.json").read_text())
        (cache,) = (role for role in manifest["roles"]["inputs"] if role["name"] == "past_0")
        assert (cache["output"], cache["past"], cache["in_place"]) == ("present_0", 2, False)
        first_cache = [
            i for part in manifest["parts"] for i in part["inputs"] if i["name"] == "past_0"
        ]
        assert [port["shape_only"] for port in first_cache] == [False, True, True, True]

    def test_sequences_keep_their_own_caches_through_a_failed_step(self, folder):
        first, second = (greedy_steps(tiny_decoder(), prompt, 6) for prompt in ([1, 2, 3], [7]))
        with Pipeline(folder) as pipe, pipe.sequence() as a, pipe.sequence() as b:
            for steps in zip(first, second, strict=True):
                for sequence, (ids, logits) in zip((a, b), steps, strict=True):
                    with pytest.raises(RunError):
                        sequence.run(["logits"], {"input_ids": np.array([[999]])})
                    assert_same([logits], sequence.run(["logits"], {"input_ids": ids}), 1e-4)
            (cache,) = a.run(["present_2"], {"input_ids": np.array([[4]])})
            assert cache.shape == (1, 2, 9, 16)
