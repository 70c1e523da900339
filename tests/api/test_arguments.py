"""Public calls name their arguments, and so do their messages."""

import inspect
import re

import numpy as np
import pytest

import onnxsplit
from onnxsplit import InputError, OnnxSplitError, plan_split, split_onnx, split_to_folder

from ..support import feeds_of


@pytest.mark.parametrize("call", [split_to_folder, split_onnx])
def test_each_call_names_and_types_every_option_of_plan_split(call):
    theirs = inspect.signature(call).parameters
    for name, ours in list(inspect.signature(plan_split).parameters.items())[1:]:
        if (call, name) == (split_onnx, "bare"):  # parts in memory have no companions
            continue
        assert theirs[name] == ours and ours.annotation is not ours.empty
        assert ours.kind != ours.VAR_KEYWORD and f"{name}:" in plan_split.__doc__


def test_a_mistyped_option_names_the_call_that_was_made(chain):
    with pytest.raises(TypeError, match=r"plan_split\(\) got an unexpected keyword"):
        plan_split(chain, 2, stratgy="best")


@pytest.mark.parametrize("cap", [1.4e4, np.int64(14_000), np.float32(14_000), np.array([14_000])])
def test_sizes_may_be_any_kind_of_number(chain, cap):
    assert plan_split(chain, max_memory=cap) == plan_split(chain, max_memory="14kB")


def test_numpy_integers_count_as_integers(chain):
    plan = plan_split(chain, np.int32(2), max_size=np.uint64(10**6), dims={"batch": np.int8(3)})
    assert plan == plan_split(chain, 2, max_size="1MB", dims={"batch": 3})


@pytest.mark.parametrize("cap", [float("nan"), float("inf"), 0.5, -1])
def test_a_number_that_is_no_size_is_refused(chain, cap):
    with pytest.raises(InputError, match="the size"):
        plan_split(chain, max_size=cap)


def test_returned_types_are_public(chain, parts):
    assert isinstance(onnxsplit.inspect_model(chain), onnxsplit.Inspection)
    assert isinstance(onnxsplit.bench_folder(parts, seconds=0), onnxsplit.Benchmark)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda model, parts: plan_split(model), "`n_parts`"),
        (lambda model, parts: plan_split(model, 3, speeds=[1, 2]), "`speeds`"),
        (lambda model, parts: plan_split(model, max_size=3000), "`slice=True`"),
        (lambda model, parts: plan_split(model, 2, profile="p"), "`balance='time'`"),
        (lambda model, parts: plan_split(model, cut_points=["x"]), "`inspect_model`"),
        (
            lambda model, parts: plan_split(model, 2, inputs=feeds_of(model), dims={"b": 1}),
            "`dims`",
        ),
        (lambda model, parts: split_to_folder(model, parts, 2), "with `folder`"),
        (lambda model, parts: onnxsplit.export_folder(parts, parts, [0]), "with `output`"),
        (lambda model, parts: onnxsplit.export_folder(parts, "out", range(5)), "`n_parts=5`"),
        (lambda model, parts: onnxsplit.merge_folder(parts, model), "`force=True`"),
        (lambda model, parts: onnxsplit.Pipeline(model.parent), "`split_to_folder`"),
    ],
)
def test_messages_name_arguments_and_no_flag(chain, parts, call, named):
    with pytest.raises(OnnxSplitError, match=re.escape(named)) as raised:
        call(chain, parts)
    assert not re.search(r"[ (]--?[a-z]", str(raised.value))
