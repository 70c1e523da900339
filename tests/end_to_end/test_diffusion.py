"""Tiny networks from diffusers, with open sizes: `.ci/run decoders` exports them."""

import os
from pathlib import Path

import pytest

from onnxsplit import export_folder, plan_split, split_to_folder

from ..support import python

if "ONNXSPLIT_DIFFUSION" not in os.environ:
    pytest.skip("runs under `.ci/run decoders`", allow_module_level=True)

SPLIT = """
import resource, sys, onnxsplit
resource.setrlimit(resource.RLIMIT_DATA, (1_500_000_000,) * 2)
print(onnxsplit.split_to_folder(sys.argv[1], sys.argv[2], 4, providers="cpu").verification)
"""


def path_of(name):
    return Path(os.environ["ONNXSPLIT_DIFFUSION"], name, "model.onnx")


@pytest.mark.parametrize("name", ["unet", "vae-decoder", "sd3"])
def test_it_is_verified_on_several_samples_in_little_memory(tmp_path, name):
    said = python("-c", SPLIT, path_of(name), tmp_path / "out", check=True).stdout
    assert said.startswith("VERIFIED") and " samples " in said


@pytest.mark.parametrize("dims", [{}, {"batch": 2, "height": 32, "width": 48}])
def test_a_unet_costs_the_same_after_onnxruntimes_optimiser(dims):
    before, after = (
        plan_split(path_of(name), 1, dims=dims).parts[0].cost for name in ("unet", "unet-optimised")
    )
    assert after == pytest.approx(before, rel=0.1)


@pytest.mark.parametrize("n_parts", [2, 5, 8])
def test_an_optimised_unet_has_ranks_at_its_cuts(tmp_path, n_parts):
    split_to_folder(path_of("unet-optimised"), tmp_path / "out", n_parts, verify=False)
    assert export_folder(tmp_path / "out", tmp_path / "models", [0, 1], to="triton")
