"""Cuts at another depth in each branch, held to a search by brute force."""

import itertools
import os
import random
from functools import cache

import numpy as np
import pytest

from onnxsplit import InfeasibleError, plan_split, split_to_folder

from ..support import assert_chain_equals, normal, parse

SEEDS = max(int(os.environ.get("ONNXSPLIT_EXAMPLES", 0)), 50)
PROVEN = "proven the best plan over all orders"


def towers(sections, activation=False, shared=False):
    """Each section lists its towers, and each tower its layers' widths. A Concat joins them."""
    lines, weights, stem, width = [], {}, "x", 32
    for s, section in enumerate(sections):
        ends = []
        for t, widths in enumerate(section):
            name = stem
            for k, shape in enumerate(itertools.pairwise([width, *widths])):
                weights[weight := f"w{s}_{0 if shared else t}_{k}"] = np.zeros(shape, np.float32)
                lines.append(f"m{s}_{t}_{k} = MatMul({name}, {weight})")
                name = f"m{s}_{t}_{k}"
                if activation:
                    lines.append(f"{name}r = Relu({name})")
                    name += "r"
            ends.append(name)
        stem, width = f"y{s}", sum(widths[-1] for widths in section)
        lines.append(f"{stem} = Concat<axis=1>({', '.join(ends)})")
    return parse(
        f"g (float[n,32] x) => (float[n,{width}] {stem}) {{ {' '.join(lines)} }}", **weights
    )


def random_sections(seed):
    draw = random.Random(seed)

    def tower():
        return [draw.choice([32, 48, 64, 96, 128, 192]) for _ in range(draw.randint(1, 4))]

    return [[tower() for _ in range(draw.randint(2, 4))] for _ in range(draw.randint(1, 2))]


def optimum(sections, speeds):
    """Try every depth in every tower for every cut. Only the weights count."""
    states, width, before = [], 32, 0
    for s, section in enumerate(sections):
        sums = [
            np.cumsum([0, *(4 * a * b for a, b in itertools.pairwise([width, *widths]))])
            for widths in section
        ]
        for depths in itertools.product(*(range(len(each)) for each in sums)):
            states.append((s, depths, before + sum(map(np.take, sums, depths))))
        width, before = sum(widths[-1] for widths in section), states[-1][2]
    section_of, totals = (np.array([state[k] for state in states]) for k in (0, 2))
    depths = np.array([[*state[1], 0, 0][:4] for state in states])
    deeper = (depths[:, None] <= depths).all(-1) & (section_of[:, None] == section_of)
    loads = np.where(deeper | (section_of[:, None] < section_of), totals - totals[:, None], np.inf)
    heaviest = loads[0] / speeds[0]
    for speed in speeds[1:]:
        heaviest = np.maximum(heaviest[:, None], loads / speed).min(0)
    return heaviest[-1]


@cache
def planned(seed):
    sections = random_sections(seed)
    layers = sum(len(tower) for section in sections for tower in section)
    n_parts = min(2 + seed % 5, layers)
    plan = plan_split(towers(sections, activation=seed % 2), n_parts, strategy="best")
    return plan, optimum(sections, [1] * n_parts)


@pytest.mark.parametrize("seeds", [range(k, k + 25) for k in range(0, SEEDS, 25)])
def test_the_best_strategy_is_within_3_percent_of_brute_force(seeds):
    for seed in seeds:
        plan, best = planned(seed)
        assert best <= plan.heaviest <= 1.03 * best, seed


def test_a_plan_is_called_proven_only_if_it_is_the_best():
    """Brute force leaves out the nodes' own bytes, of which a part has 60 or so for each."""
    plans = [planned(seed) for seed in range(50)]
    proven = [(plan, best) for plan, best in plans if plan.proven_best]
    assert len(proven) > 25 and sum(plan.gap > 0.03 for plan, _ in proven) > 5
    for plan, best in proven:
        nodes = max(part.nodes for part in plan.parts)
        assert plan.heaviest <= 1.001 * best + 80 * nodes and PROVEN in " ".join(str(plan).split())


TWINS = [[[64, 128], [64, 128]]]
"""Layers of 8 and 32 kB."""


def test_a_plan_that_keeps_to_an_order_is_not_called_proven():
    narrow = plan_split(towers([[[32, 64]], [[64, 64], [64, 64]]]), 2, strategy="single")
    assert narrow.gap > 0.3 and not narrow.proven_best and PROVEN not in str(narrow)


@pytest.mark.parametrize("relay", [False, True])
def test_interleaved_parts_are_verified(tmp_path, relay):
    result = split_to_folder(towers(TWINS), tmp_path / "out", 3, relay=relay)
    assert result.verification.passed and set(result.plan.boundaries[0]) == {"m0_0_0", "m0_1_0"}
    assert_chain_equals(towers(TWINS), tmp_path / "out", {"x": normal(2, 32)}, relay=relay)


@pytest.mark.parametrize("seed", range(12))
def test_speeds_apply(seed):
    sections, speeds = random_sections(seed), random.Random(seed).choices([1, 1.5, 2], k=3)
    plan = plan_split(towers(sections), speeds=speeds, strategy="best")
    assert plan.heaviest <= 1.03 * optimum(sections, speeds)


@pytest.mark.parametrize("cap", ["max_size", "max_memory"])
@pytest.mark.parametrize("balance", ["size", "flops"])
def test_a_cap_that_only_interleaving_meets(cap, balance):
    for n_parts in (3, None):
        assert len(plan_split(towers(TWINS), n_parts, balance=balance, **{cap: "37kB"}).parts) == 3
    with pytest.raises(InfeasibleError):
        plan_split(towers(TWINS), 2, **{cap: "37kB"})


def test_towers_that_share_their_weights_are_cut_level_with_each_other():
    plan = plan_split(towers([[[32] * 6] * 2], shared=True), 3, strategy="best")
    assert sum(part.size for part in plan.parts) == plan.size and plan.gap < 0.02


def test_a_product_stays_with_its_activation():
    plan = plan_split(towers(TWINS, activation=True), 3, balance="flops")
    assert plan.gap < 0.25 and all(name[-1] == "r" for names in plan.boundaries for name in names)


def test_links_choose_the_narrow_place_in_each_tower():
    model = towers([[[256, 256, 2, 256, 256]] * 2])
    plan = plan_split(model, 2, balance="flops", bandwidth="5GB/s", dims={"n": 64})
    assert set(plan.boundaries[0]) == {"m0_0_2", "m0_1_2"}


def test_a_graph_too_wide_for_an_exact_search_is_improved():
    plan = plan_split(towers([[[32, 512]] * 16]), 17, strategy="best")
    assert plan.heaviest < 1.03 * 4 * 32 * 512
