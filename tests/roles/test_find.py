"""Roles come from the graph, names only break ties, and the caller has the last word."""

import pytest

from onnxsplit import InputError, demo_model, inspect_model

from ..models import decoder, stateful
from ..models.random_decoder import RandomDecoder
from ..support import parse, saved


def roles_of(model, **options):
    """Give each input's kind, with its axes for the batch, the tokens and the past."""
    roles = inspect_model(model, **options).roles
    return {role.name: (role.kind, role.batch, role.tokens, role.past) for role in roles.inputs}


@pytest.mark.parametrize(
    ("model", "name", "role"),
    [
        (stateful.summing(), "ids", ("tokens", 0, 1, None)),
        (stateful.summing(), "held", ("cache", 0, None, 1)),
        (stateful.with_an_offset(), "n", ("past_count", None, None, None)),
        (stateful.grouped(), "valid", ("mask", 0, None, 1)),
        (stateful.grouped(), "x0", ("tokens", 0, 1, None)),
        (stateful.grouped(counted=False), "last", ("last_index", 0, None, None)),
        (stateful.grouped(counted=False), "total", ("total_count", None, None, None)),
        (stateful.grouped(past=64), "old_k0", ("fixed_length_cache", 0, None, 2)),
        (stateful.windowed(32), "old_v1", ("windowed_cache", 0, None, 2)),
        (stateful.scattered(), "old1", ("fixed_length_cache", None, None, 1)),
        (stateful.for_an_npu(), "old1", ("appended_cache", None, None, 1)),
        (stateful.for_an_npu(), "bias", ("mask", None, 1, 2)),
        (stateful.convolving(), "before", ("state", 0, None, None)),
        (stateful.convolving(), "x", ("tokens", 0, 2, None)),
        (stateful.recurrent(), "x", ("tokens", None, 0, None)),
        (decoder.causal_decoder(), "position_ids", ("positions", 0, 1, None)),
        (demo_model(), "attention_mask", ("mask", 0, None, None)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_inputs_role(model, name, role):
    assert roles_of(model)[name] == role


@pytest.mark.parametrize("seed", range(40))
def test_misleading_names_and_any_order_of_axes_change_nothing(seed):
    drawn = RandomDecoder(seed)
    design, roles = drawn.design, roles_of(drawn.model)
    kind = {"growing": "cache", "new rows": "appended_cache", "trimmed": "trimmed_cache"}
    order = design.cache_order
    assert roles[drawn.names["k1"]] == (
        kind[design.cache],
        order.index("B"),
        None,
        order.index("P"),
    )
    assert roles[drawn.names["ids"]][1:] == (
        design.tokens.index("B"),
        design.tokens.index("S"),
        None,
    )
    if design.mask != "none":
        axes = (2, 3) if design.mask == "additive" else (None, 1)
        assert roles[drawn.names["mask"]] == ("mask", 0, *axes)


@pytest.mark.parametrize("model", [stateful.grouped(head_size="d"), stateful.dequantised()])
def test_a_symbolic_head_size_is_found_behind_a_split_or_a_quantised_weight(model):
    assert inspect_model(model).roles.by_name["old_k1"].shape == ["batch", 1, "past", 16]


@pytest.mark.parametrize(
    "text",
    [
        "g (float[n,4] a, float[m,4] b) => (float[?,4] c, float[?,4] d) "
        "{ c = Concat<axis=0>(a, b)  d = Abs(c) }",
        "g (float[n,4] a, float[n,4] b) => (float[n,8] c, float[n,8] d) "
        "{ c = Concat<axis=1>(a, b)  d = Abs(c) }",
        "g (float[n,4] a) => (float[n,4] c, float[n,4] d) { c = Identity(a)  d = Abs(a) }",
    ],
)
def test_joining_or_handing_on_inputs_makes_no_cache(text):
    assert not inspect_model(parse(text)).roles.carried


def test_the_caller_corrects_a_role_and_inspect_shows_it(cli, tmp_path):
    model = stateful.summing("x = Add(e, h)", ", float[b,1,8] h", "y = Identity(z)  hn = Abs(h)",
                             ", float[b,1,8] hn")  # fmt: skip
    assert roles_of(model)["h"][0] == "fixed"
    assert roles_of(model, roles={"h": "state:output=hn"})["h"] == ("state", 0, None, None)
    _, text, _ = cli("inspect", saved(model, tmp_path / "m.onnx"), "--role", "h=state:output=hn")
    assert "state:batch=0" in text and "cache:batch=0,past=1" in text


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"idz": "tokens"}, "no input 'idz'. Did you mean 'ids'"),
        ({"ids": "token"}, "is no role. Did you mean 'tokens'"),
        ({"ids": "tokens:tokens=5"}, "has no axis 5"),
        ({"ids": "mask:past=5"}, "has no axis 5"),
        ({"ids": "tokens:window=4"}, "has no window"),
        ({"ids": "tokens:batch=1,tokens=1"}, "one axis for two things"),
        ({"ids": "tokens:time=1"}, "cannot read 'time=1'"),
        ({"held": "cache:output=nothing"}, "no output 'nothing'"),
        ({"ids": "state"}, "state with no output"),
    ],
)
def test_a_correction_that_cannot_be_right_is_refused(roles, message):
    with pytest.raises(InputError, match=message):
        inspect_model(stateful.summing(), roles=roles)
