"""Planning by cost, for unequal devices, and under caps."""

import json
import re
from itertools import combinations

import numpy as np
import onnx
import pytest

from onnxsplit import InfeasibleError, InputError, plan_split, split_to_folder
from onnxsplit.units import parse_size

from ..support import parse, part_files


@pytest.fixture
def pyramid():
    """The time is in the first two layers, and the weight in the last two."""
    return parse(
        """g (float[N,16,96,96] x) => (float[N,400] y) {
            a = Conv<pads=[1,1,1,1]>(x, k1)  b = Conv<pads=[1,1,1,1]>(a, k2)
            c = GlobalAveragePool(b)  d = Flatten(c)  e = MatMul(d, u)  f = MatMul(e, v)
            y = MatMul(f, w) }""",
        k1=(16, 16, 3, 3),
        k2=(16, 16, 3, 3),
        u=(16, 400),
        v=(400, 400),
        w=(400, 400),
    )


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GB", 2e9),
        ("2 GiB", 2**31),
        ("500mb", 5e8),
        ("1.5G", 1.5e9),
        (" .5\u00a0kB ", 500),
        ("9B", 9),
    ],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["1,5GB", "2", "GB", "-1GB", "0MB", "2 gigs", ""])
def test_unclear_sizes_are_refused(text):
    with pytest.raises(InputError):
        parse_size(text)


def test_flops_and_bytes_give_different_cuts(pyramid):
    assert plan_split(pyramid, 2).boundaries == (("f",),)
    plan = plan_split(pyramid, 2, balance="flops", dims={"N": 3})
    assert plan.boundaries == (("a",),) and plan.parts[0].cost == 2 * 3 * 96 * 96 * 16 * 16 * 9
    assert plan.speedup == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize(
    ("inputs", "node", "weights", "multiply_adds"),
    [
        ("float[3,5,8] x", "MatMul(x, w)", {"w": (8, 6)}, 3 * 5 * 8 * 6),
        ("float[8,3] x", "Gemm<transA=1, transB=1>(x, w)", {"w": (6, 8)}, 3 * 8 * 6),
        ("float[1,4,9] x", "Conv<group=2>(x, w)", {"w": (6, 2, 3)}, 6 * 7 * 2 * 3),
        ("float[1,4,9] x", "ConvTranspose(x, w)", {"w": (4, 6, 3)}, 4 * 9 * 6 * 3),
        ("uint8[3,8] x", "MatMulInteger(x, w)", {"w": np.ones((8, 6), np.uint8)}, 3 * 8 * 6),
        ("float[5,2,8] x", "GRU<hidden_size=4>(x, w, r)", {"w": (1, 12, 8), "r": (1, 12, 4)}, 1440),
        ("float[2,3,8] x", 'Einsum<equation="...i,ij->...j">(x, w)', {"w": (8, 6)}, 2 * 3 * 8 * 6),
        ("float[1,2,5,8] x", "Attention(x, x, x)", {}, 2 * 5 * 5 * (2 * 8 + 4)),  # 4 for Softmax
        ("float[1,5,8] x", "com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x)", {}, 600),
        ("float[1,5,2,3,4] x", "com.microsoft.MultiHeadAttention<num_heads=2>(x)", {}, 600),
        ("float[1,9,9,4] x", "com.microsoft.NhwcConv(x, w)", {"w": (6, 3, 3, 4)}, 7 * 7 * 6 * 36),
        ("float[3,8] x", "com.microsoft.FusedMatMul<transB=1>(x, w)", {"w": (6, 8)}, 3 * 8 * 6),
        (
            "float[3,32] x",
            "com.microsoft.MatMulNBits<K=32, N=6, bits=4, block_size=32>(x, w, s)",
            {"w": np.ones((6, 1, 16), np.uint8), "s": (6,)},
            3 * 32 * 6,
        ),
    ],
)
def test_static_costs(inputs, node, weights, multiply_adds):
    text = f"g ({inputs}) => (int64 n) {{ y = {node}  n = Size(y) }}"
    model = parse(text, '"": 23, "com.microsoft": 1', 11, **weights)
    assert plan_split(model, 1, balance="flops").parts[0].cost == 2 * multiply_adds


def test_shapes_are_followed_through_shape_arithmetic():
    model = parse(
        """g (float[N,S,8] x) => (float[?,6] y) {
            n = Size(x)  rows = Div(n, eight)  shape = Concat<axis=0>(rows, eight)
            flat = Reshape(x, shape)  y = MatMul(flat, w) }""",
        eight=np.int64([8]),
        w=(8, 6),
    )
    cost = plan_split(model, 1, balance="flops", dims={"N": 10, "S": 70}).parts[0].cost
    assert cost == pytest.approx(2 * 700 * 8 * 6, abs=100)


def test_a_measured_profile_is_saved_and_used_again(pyramid, tmp_path):
    path = tmp_path / "profile.json"
    plan = plan_split(pyramid, 2, balance="time", profile=path)
    profile = json.loads(path.read_text())
    assert sum(profile["seconds"].values()) == pytest.approx(sum(p.cost for p in plan.parts))
    profile["seconds"] = dict.fromkeys(profile["seconds"], 0) | {"d": 2, "e": 1, "y": 1}
    path.write_text(json.dumps(profile))
    plan = plan_split(pyramid, 2, balance="time", profile=path)
    assert (plan.boundaries, plan.heaviest, plan.speedup) == ((("d",),), 2, 2)
    del profile["seconds"]["e"]
    path.write_text(json.dumps(profile))
    with pytest.raises(InputError, match="another model"):
        plan_split(pyramid, 2, balance="time", profile=path)


def test_faster_devices_get_more(chain):
    plan = plan_split(chain, speeds=[1, 2.5, 0.5])
    assert [part.nodes for part in plan.parts] == [4, 10, 2]
    assert plan.gap < 0.01


def file_sizes(folder):
    return [sum(f.stat().st_size for f in folder.glob(f"{p.name}*")) for p in part_files(folder)]


@pytest.mark.parametrize(
    "name", ["plain_chain", "external_one_file", "shared_mask", "local_functions"]
)
def test_max_size_gives_the_fewest_parts_to_the_byte(awkward, tmp_path, name):
    path, out = awkward(name), tmp_path / "out"
    split_to_folder(path, out, 2, strategy="best", verify=False)
    cap = max(file_sizes(out))
    for lowered in range(3):
        split_to_folder(path, out, max_size=cap, force=True, verify=False)
        assert max(file_sizes(out)) <= cap
        assert len(file_sizes(out)) == 2 or lowered
        cap = max(file_sizes(out)) - 1


def test_max_size_equals_brute_force(chain, tmp_path):
    out, names = tmp_path / "out", [node.output[0] for node in onnx.load(chain).graph.node[:-1]]
    smallest = np.inf
    for cuts in combinations(names[2:12], 2):
        split_to_folder(chain, out, cut_points=cuts, force=True, verify=False)
        smallest = min(smallest, max(file_sizes(out)))
    assert len(plan_split(chain, max_size=smallest).parts) == 3
    assert len(plan_split(chain, max_size=smallest - 1).parts) == 4


def test_memory_counts_weights_and_live_activations(pyramid):
    (whole,) = plan_split(pyramid, 1, dims={"N": 4}).parts
    tensor = 4 * 16 * 96 * 96 * 4
    slack = 2 * (2 * tensor - 1e6)
    assert whole.memory == pytest.approx(whole.size + 3 * tensor + slack, rel=0.01)


def test_each_device_has_its_own_memory(chain):
    plan = plan_split(chain, max_memory=["9kB", "30kB", "5kB"], balance="flops")
    assert [part.nodes for part in plan.parts] == [4, 10, 2]
    assert len(plan_split(chain, max_memory="14kB").parts) == 3


@pytest.mark.parametrize("option", ["max_size", "max_memory"])
@pytest.mark.parametrize(
    ("n_parts", "cap", "blocker"), [(None, "3kB", "'weight_"), (2, "9kB", "4 parts")]
)
def test_a_cap_that_cannot_be_met_names_the_nearest_that_can(chain, option, n_parts, cap, blocker):
    with pytest.raises(InfeasibleError, match=blocker) as raised:
        plan_split(chain, n_parts, **{option: cap})
    nearest = parse_size(re.search(r"Raise \S+ to ([\d.]+kB)", str(raised.value))[1])
    assert plan_split(chain, n_parts, **{option: nearest}).parts
    with pytest.raises(InfeasibleError):
        plan_split(chain, n_parts, **{option: int(nearest * 0.9)})


@pytest.mark.parametrize("name", ["tied_weight", "tied_transpose", "early_output"])
@pytest.mark.parametrize("speeds", [[1, 1], [1, 3], [2, 1, 1]])
def test_no_bound_is_above_the_optimum(awkward, name, speeds):
    path = awkward(name)
    names = [n.output[0] for n in onnx.load(path).graph.node[:-1] if n.op_type != "Transpose"]
    for balance in ("size", "flops"):
        options = {"speeds": speeds, "balance": balance}
        every_plan = (
            plan_split(path, None, c, **options) for c in combinations(names, len(speeds) - 1)
        )
        optimum, plan = min(each.heaviest for each in every_plan), plan_split(path, **options)
        assert (
            plan.lower_bound <= optimum <= plan.heaviest <= 1.15 * optimum
        )  # fused nodes stay together


def test_only_the_device_that_is_too_small_is_asked_to_grow(chain):
    with pytest.raises(InfeasibleError, match=r"to 4\.\d\dkB,1\.00GB"):
        plan_split(chain, max_memory=["1kB", "1GB"])


def test_types_that_numpy_lacks_can_be_timed():
    text = "g (bfloat16[N] x) => (float[N] y) { a = Cast<to=1>(x)  y = Neg(a) }"
    assert all(part.cost > 0 for part in plan_split(parse(text), 2, balance="time").parts)
