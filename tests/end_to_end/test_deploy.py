"""The manual's recipes, and more, in onnxruntime-genai, Optimum and Triton: `.ci/run servers`.

genai's builder and Optimum need different releases of transformers, so that step runs the tests
named `optimum` apart from the others.
"""

import os
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from onnxsplit import InputError, demo_model, optimum_session, split_to_folder

from ..export.test_triton import with_triton
from ..models import families, real
from ..support import ROOT, assert_same, python, run_model, saved
from ..test_docs import blocks, follow, shell

if "ONNXSPLIT_TRITON_PYTHON" not in os.environ:
    pytest.skip("runs under `.ci/run servers`", allow_module_level=True)

DEPLOY = ROOT / "docs/deploy.rst"
PROMPT = "The capital of France is"
IDS = np.array([[5, 17, 3]])
FEEDS = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}


def block(page, language, words):
    (found,) = (text for text in blocks(page, language) if words in text)
    return found


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    subprocess.run(["rm", "-r", tmp_path], check=True)  # the models are large


def test_the_page_on_serving_and_the_genai_recipe_give_the_whole_models_text(capsys):
    served = follow(ROOT / "docs/serve-several-users.rst")
    shell(block(DEPLOY, "sh", "for-genai"))
    program, texts = block(DEPLOY, "python", "genai.Model"), []
    for folder in ("for-genai", "smollm2"):
        exec(program.replace("for-genai", folder), {})
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] and texts[0].startswith(f"{PROMPT} Paris")
    assert served.count(texts[0][: len(PROMPT) + 30]) == 2 and "tokens per second" in served
    printed = shell(f"python {ROOT}/scripts/generate_text.py for-genai '{PROMPT}' --tokens 3")
    assert printed.startswith(f"{PROMPT} Paris")


def genai_tokens(folder, turns, max_length=40, **search):
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    params = genai.GeneratorParams(model)
    params.set_search_options(max_length=max_length, batch_size=len(turns[0]), **search)
    generator = genai.Generator(model, params)
    for tokens in turns:
        generator.append_tokens(np.int32(tokens))
        for _ in range(10):
            generator.generate_next_token()
    return [generator.get_sequence(row).tolist() for row in range(len(turns[0]))]


@pytest.mark.parametrize("name", ["small-gqa", "small-int4"])
def test_genai_generates_the_same_tokens(name):
    built = Path(os.environ.get("ONNXSPLIT_MODELS", "."), name)
    folder = built if built.exists() else real.build(name, Path()).parent
    ways = [
        ([[[504, 3575, 282]], [[17, 4649]]], {}),
        ([[[504, 3575, 282], [9, 314, 77]]], {}),
        ([[[504, 3575, 282]]], {"num_beams": 3, "past_present_share_buffer": False}),
    ]
    expected = [genai_tokens(folder, turns, **search) for turns, search in ways]
    assert len(set(expected[0][0])) > 10
    for n_parts, sliced in [(1, False), (4, False), (8, True)]:
        plan = split_to_folder(folder, "out", n_parts, slice=sliced, force=True).plan
        assert bool(plan.rewrites) == sliced
        assert [genai_tokens("out", turns, **search) for turns, search in ways] == expected


@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_family_generates_the_same_tokens_beyond_its_window(name):
    built = Path(os.environ.get("ONNXSPLIT_FAMILIES", "."), name)
    if not built.exists():
        shell(f"PYTHONPATH={ROOT} python -m tests.models.families {built.parent} {name}")
    prompts = np.random.default_rng(0).integers(1, families.WORDS, (2, 2 * families.WINDOW + 9))
    split_to_folder(built, "out", 3)
    for rows, is_sampled in product([prompts[:1], prompts], [False, True]):
        search = {"min_length": 300, "do_sample": is_sampled, "top_k": 50, "random_seed": 1}
        whole, ours = (genai_tokens(each, [rows], 300, **search) for each in (built, "out"))
        assert ours == whole
    assert len(set(whole[0][-10:])) > 3  # greedy tokens of random weights may all be alike


def test_the_triton_recipe():
    saved(demo_model(), "model.onnx")
    shell(block(DEPLOY, "sh", "--to triton"))
    printed = with_triton("models", "-c", block(DEPLOY, "python", "tritonclient"))
    assert printed == f"{run_model('model.onnx', FEEDS)['logits'].argmax(-1)}\n"


def test_the_recipe_for_a_folder_for_each_gpu():
    saved(demo_model(), "model.onnx")
    np.savez("inputs.npz", **FEEDS)
    shell(block(DEPLOY, "sh", "export-shards"))
    assert_same(run_model("model.onnx", FEEDS), dict(np.load("outputs.npz")), 1e-5)


def assert_generates_alike(whole, ours, **inputs):
    for num_beams in (1, 3):
        expected, found = (
            model.generate(**inputs, max_new_tokens=12, num_beams=num_beams).tolist()
            for model in (whole, ours)
        )
        assert found == expected and expected[0]


def test_the_optimum_recipe(capsys):
    from optimum.onnxruntime import ORTModelForCausalLM

    shell(block(DEPLOY, "sh", "distilgpt2"))
    recipe = {}
    exec(block(DEPLOY, "python", "ORTModelForCausalLM"), recipe)
    assert capsys.readouterr().out.startswith(PROMPT)
    whole, ours = ORTModelForCausalLM.from_pretrained("gpt2"), recipe["model"]
    assert_generates_alike(whole, ours, **recipe["prompt"])
    with pytest.raises(InputError, match="devices"):
        ours.session.set_providers(["CUDAExecutionProvider"])
    with pytest.raises(Exception, match="format"):
        ours.save_pretrained("saved")
    assert not list(Path("saved").glob("*.onnx"))


def test_whisper_in_optimum():
    import torch
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq

    shell(block(DEPLOY, "sh", "whisper"))
    recipe = {}
    exec(block(DEPLOY, "python", "ORTModelForWhisper"), recipe)
    whole, ours = ORTModelForSpeechSeq2Seq.from_pretrained("whisper"), recipe["model"]
    features = torch.randn(2, 80, 3000, generator=torch.Generator().manual_seed(0))
    assert_generates_alike(whole, ours, input_features=features)


@pytest.mark.filterwarnings("error:a batch runs whole")
def test_a_diffusion_pipeline_in_optimum():
    import torch
    from optimum.onnxruntime import ORTDiffusionPipeline

    python("-m", "tests.models.diffusion", Path.cwd(), "stable-diffusion", cwd=ROOT, check=True)
    page, recipe = ROOT / "docs/diffusion.rst", {}
    shell(block(page, "sh", "exported"))
    exec(block(page, "python", "unet_session"), recipe)
    assert Path("lighthouse.png").is_file() and len(recipe["unet"].plan.parts) == 2
    sessions = {
        f"{name}_session": optimum_session(f"exported/{name}/model.onnx", devices, micro_batch=rows)
        for name, devices, rows in [("vae_decoder", "cpu", None), ("unet", ["cpu", "cpu"], 1)]
    }
    whole, ours, overlapped = (
        pipeline("a cat", 16, 16, 3, generator=torch.manual_seed(0), output_type="np").images
        for pipeline in (
            ORTDiffusionPipeline.from_pretrained("exported"),
            recipe["pipeline"],
            ORTDiffusionPipeline.from_pretrained("exported", **sessions),
        )
    )
    assert whole.std() > 0.01 and abs(whole - ours).max() < 1e-3 > abs(whole - overlapped).max()
