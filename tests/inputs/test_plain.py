"""The masks, counts and first caches that follow from roles."""

import numpy as np
import pytest

from onnxsplit import InputError, inspect_model
from onnxsplit.inputs.made_up import MadeUpText
from onnxsplit.inputs.plain_steps import first_not_plain, initial_values, plain_like
from onnxsplit.inputs.roles import Role, Roles, StepSize

from ..models import stateful
from ..support import normal

STEP = StepSize(rows=1, past=2, new=2)


@pytest.mark.parametrize(
    ("role", "like", "expected"),
    [
        (Role("m", "mask", past=1), np.zeros((1, 9), np.int32), [[1, 1, 1, 1]]),
        (Role("m", "mask", past=0, shape=[6]), np.zeros(6, bool), [1, 1, 1, 1, 0, 0]),
        (
            Role("m", "mask", tokens=0, past=1, additive=True),
            np.float32([[0, -np.inf]]),
            [[0, 0, 0, -np.inf], [0, 0, 0, 0]],
        ),
        (Role("p", "positions", tokens=1), np.zeros((3, 5), np.int64), [[2, 3]] * 3),
        (Role("n", "past_count"), np.array(0), 2),
        (Role("n", "total_count"), np.int32([0]), [4]),
        (Role("n", "last_index"), np.int32([0]), [3]),
    ],
)
def test_the_value_in_a_plain_step(role, like, expected):
    value = plain_like(role, Roles([role]), like, STEP)
    np.testing.assert_array_equal(value, np.array(expected, like.dtype), strict=True)


@pytest.mark.parametrize("mask", [[0, 1, 1, 1], [1, 1, 1, 0], [1, 1], [1, 1, 2, 2]])
def test_padding_or_another_length_is_not_plain(mask):
    roles = Roles([role := Role("m", "mask", batch=0, past=1)])
    assert first_not_plain(roles, {"m": np.int64([mask])}, STEP) is role
    assert first_not_plain(roles, {"m": np.ones((1, 4))}, STEP) is None


def test_caches_start_empty_or_as_a_window_and_states_as_zeros():
    for model, feeds, shape in [
        (stateful.grouped(head_size="d"), {"x0": normal(3, 5, 32)}, (3, 1, 0, 16)),
        (stateful.windowed(32), {"x0": normal(2, 5, 32)}, (2, 1, 32, 16)),
        (stateful.convolving(), {"x": normal(3, 4, 5)}, (3, 4, 2)),
    ]:
        found = inspect_model(model)
        values = initial_values(found.roles, found.inputs, feeds).values()
        assert {value.shape for value in values} == {shape} and not any(map(np.any, values))


def test_a_shape_that_nothing_settles_is_asked_for():
    found = inspect_model(stateful.summing())
    roles = Roles([Role("held", "cache", 0, past=1, output="grown", shape=["b", "p", "d"])])
    with pytest.raises(InputError, match="whole shape of the cache 'held'"):
        initial_values(roles, found.inputs, {})


def test_a_made_up_text_is_the_same_however_it_is_divided():
    roles = inspect_model(stateful.summing()).roles
    text = MadeUpText(roles, {"ids": np.zeros((2, 1), np.int64)})
    whole, other = text.step(0, 9)["ids"], text.unlike_from(4).step(0, 9)["ids"]
    assert (np.hstack([text.step(0, 4)["ids"], text.step(4, 9)["ids"]]) == whole).all()
    assert (whole[:, :4] == other[:, :4]).all() and (whole[:, 4:] != other[:, 4:]).all()
