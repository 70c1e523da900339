"""Running models and parts with plain onnxruntime, which knows nothing of onnxsplit."""

import contextlib
import copy
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from onnxsplit.run.scheduler import Line

ROOT = Path(__file__).parent.parent


def as_written(options):
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")


def session(model, threads=0):
    as_written(options := onnxruntime.SessionOptions())
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def default_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run_model(model, feeds, threads=0):
    opened = session(model, threads)
    return dict(zip((o.name for o in opened.get_outputs()), opened.run(None, feeds), strict=True))


def part_files(folder):
    return sorted(Path(folder).glob("part-*.onnx"))


def run_parts(parts, feeds, relay=False, opener=session):
    """With `relay`, a part is offered only what the one before it gave."""
    values = dict(feeds)
    for part in part_files(parts) if isinstance(parts, Path) else parts:
        opened = opener(part)
        ports = [*opened.get_inputs(), *opened.get_overridable_initializers()]
        given = {p.name: values[p.name] for p in ports if values.get(p.name) is not None}
        names = [output.name for output in opened.get_outputs()]
        # In older onnxruntimes, an output may borrow an input's memory without keeping it alive.
        made = dict(zip(names, copy.deepcopy(opened.run(None, given)), strict=True))
        values = made if relay else values | made
    return values


@contextlib.contextmanager
def held_up(pipe):
    """Keep the first stage's worker busy, so that what is submitted meanwhile waits together."""
    at_work, free, scheduler = threading.Event(), threading.Event(), pipe._engine.scheduler

    def job():
        at_work.set()
        assert free.wait(60)
        yield from ()

    scheduler.submit(job(), Line())
    at_work.wait()
    try:
        yield
    finally:
        free.set()


def wait_until_idle(pipe):
    scheduler = pipe._engine.scheduler
    with scheduler._lock:
        assert scheduler._changed.wait_for(lambda: scheduler.idle, 60)
    scheduler.workers.dismiss(None)


def count_runs(pipe):
    """Return a list that grows with each run of a pipeline's last stage."""
    runs, stage = [], pipe._engine.chain.stages[-1]
    run = stage.run
    stage.run = lambda inputs, call: runs.append(None) or run(inputs, call)
    return runs


def assert_same(expected, actual, tolerance=0.0):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_same(value, actual[key], tolerance)
    elif isinstance(expected, list):
        for value, other in zip(expected, actual, strict=True):
            assert_same(value, other, tolerance)
    elif tolerance and np.asarray(expected).dtype.kind == "f":
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def assert_chain_equals(model, parts, feeds, tolerance=0.0, relay=False):
    assert_same(run_model(model, feeds), run_parts(parts, feeds, relay), tolerance)


def feeds_of(path):
    with np.load(path.with_suffix(".inputs.npz")) as arrays:
        return {k: v.astype(object) if v.dtype.kind == "U" else v for k, v in arrays.items()}


def claimed(shape):
    """Give None for each axis whose name was made up for a boundary, and so claims nothing."""
    return shape and [None if str(dim).startswith("unk__boundary_") else dim for dim in shape]


def passes_checker(model, full=True):
    try:
        onnx.checker.check_model(model, full_check=full)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def parse(text, opsets='"": 21', ir_version=10, **weights):
    """Make a model from ONNX text syntax. A weight given as a shape is drawn at random."""
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{opsets}]>\n{text}")
    for index, (name, value) in enumerate(weights.items()):
        array = normal(*value, seed=index + 1) / 4 if isinstance(value, tuple) else value
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def saved(model, path):
    onnx.save(model, path)
    return path


def snapshot(folder):
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def custom_ops_library():
    # Importing it would switch every later subprocess to protobuf's slow Python parser.
    with patch.dict(os.environ):
        return pytest.importorskip("onnxruntime_extensions").get_library_path()


def link(path, target):
    """Windows may refuse to make a link, and Wine only pretends to."""
    with contextlib.suppress(OSError):
        os.symlink(target, path)
    if not os.path.islink(path):
        pytest.skip("symbolic links cannot be made here")
