"""Real models for tests and benchmarks: `python -m tests.models.real DIR NAME...`.

Writes DIR/NAME/model.onnx and its feeds, DIR/NAME/model.inputs.npz. The first five are
downloads and need only huggingface_hub. The others are exported from published weights:

    resnet50, vit, smollm2-*   torch 2.13, transformers 5, onnxscript, onnxruntime-genai
    t5-merged                  torch 2.13, transformers 4.57, optimum-onnx

The small-* models come from the same exporters, with random weights: see `.ci/steps/decoders`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

Feeds = dict[str, np.ndarray]
Builder = Callable[[Path], Feeds]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
rng = np.random.default_rng(0)


def download(repo: str, file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repo, file), path)


def minilm(file: str, path: Path) -> Feeds:
    """BERT encoder: every layer reads the mask; one embedding is half the weight."""
    download("Xenova/all-MiniLM-L6-v2", file, path)
    ids = rng.integers(1000, 20000, (2, 12))
    mask = np.ones_like(ids)
    mask[1, 9:] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}


def kokoro(file: str, path: Path) -> Feeds:
    """Speech: shared weights, parallel branches, an output length that depends on data."""
    download("onnx-community/Kokoro-82M-v1.0-ONNX", file, path)
    return {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]),
        "style": rng.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


def piper(path: Path) -> Feeds:
    """Speech with random operators; these feeds scale the noise to zero."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    download("rhasspy/piper-voices", voice, path)
    ids = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    return {"input": ids, "input_lengths": np.array([15]), "scales": np.float32([0, 1, 0])}


def export_single_input(model, name: str, shape: tuple, path: Path, **options) -> Feeds:
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.m = model

        def forward(self, x):
            return self.m(x)[0]

    x = rng.standard_normal(shape, np.float32)
    arguments = (torch.from_numpy(x),)
    torch.onnx.export(
        FirstOutput().eval(), arguments, path, input_names=[name], output_names=["y"], **options
    )
    return {name: x}


def classifier(repo: str, path: Path) -> Feeds:
    """Image classifier. In resnet50 the weight sits in the last blocks, and the time does not."""
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(repo)
    axes = {"pixel_values": {0: "batch"}, "y": {0: "batch"}}
    options = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
    return export_single_input(model, "pixel_values", (1, 3, 224, 224), path, **options)


def decoder_with_cache(repo: str, dynamo: bool, path: Path) -> Feeds:
    """Language model with a key-value cache in and out, and a tied embedding."""
    import torch
    import transformers

    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        repo, dtype=torch.float32, attn_implementation="eager"
    )

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.m = model

        def forward(self, ids, mask, positions, past):
            cache = transformers.DynamicCache()
            for i, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
                cache.update(keys, values, i)
                cache.layers[i].keys, cache.layers[i].values = keys, values
            out = self.m(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
            return out.logits, *flatten(out.past_key_values)

    def flatten(cache):
        return [t for layer in cache.layers for t in (layer.keys, layer.values)]

    ids = torch.from_numpy(rng.integers(100, 20000, (2, 8)))
    past = [t.contiguous() for t in flatten(model(ids[:, :5], use_cache=True).past_key_values)]
    step = ids[:, 5:].clone(), torch.ones_like(ids), torch.arange(5, 8).repeat(2, 1)
    slots = [f"{i // 2}.{('key', 'value')[i % 2]}" for i in range(len(past))]
    inputs = ["input_ids", "attention_mask", "position_ids"]
    inputs += [f"past_key_values.{slot}" for slot in slots]
    outputs = ["logits"] + [f"present.{slot}" for slot in slots]
    step_axes = [{0: "batch", 1: name} for name in ("seq", "total", "seq")]
    past_axes = [{0: "batch", 2: "past"} for _ in slots]
    if dynamo:
        options = {"external_data": True, "dynamic_shapes": (*step_axes, past_axes)}
    else:
        axes = step_axes + past_axes + step_axes[:1] + [{0: "batch", 2: "total"}] * len(slots)
        options = {
            "opset_version": 17,
            "dynamic_axes": dict(zip(inputs + outputs, axes, strict=True)),
        }
    names = {"input_names": inputs, "output_names": outputs}
    torch.onnx.export(Flat().eval(), (*step, past), path, dynamo=dynamo, **names, **options)
    return {name: tensor.numpy() for name, tensor in zip(inputs, (*step, *past), strict=True)}


def cache_after(path: Path, feeds: Feeds, heads: int, dtype=np.float32) -> Feeds:
    """Run once with an empty cache and return the cache for the next step."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    slots = [i.name for i in session.get_inputs() if i.name.startswith("past")]
    empty = dict.fromkeys(slots, np.zeros((1, heads, 0, 64), dtype))
    presents = [slot.replace("past_key_values", "present") for slot in slots]
    return dict(zip(slots, session.run(presents, feeds | empty), strict=True))


def genai_decoder(repo: str, precision: str, path: Path, device: str = "cpu") -> Feeds:
    """Fused com.microsoft operators that onnx can neither check nor type."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            sys.executable,
            "-m",
            "onnxruntime_genai.models.builder",
            "-m" if repo == SMOLLM else "-i",
            repo,
        ]
        command += ["-p", precision, "-e", device, "-o", path.parent, "-c", scratch]
        subprocess.run([*command, "--extra_options", "hf_token=false"], check=True)
    ids = rng.integers(100, 20000, (1, 5))
    prompt = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    cache = cache_after(path, prompt, 3, np.float32 if device == "cpu" else np.float16)
    return {"input_ids": np.array([[300]]), "attention_mask": np.ones((1, 6), np.int64)} | cache


def t5_merged(repo: str, path: Path) -> Feeds:
    """A merged decoder: the whole graph is one If on `use_cache_branch`."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "optimum.exporters.onnx", "-m", repo]
        subprocess.run([*command, "--task", "text2text-generation-with-past", scratch], check=True)
        shutil.copyfile(Path(scratch, "decoder_model_merged.onnx"), path)
    encoder = {
        "encoder_attention_mask": np.ones((1, 7), np.int64),
        "encoder_hidden_states": rng.normal(0, 0.2, (1, 7, 512)).astype(np.float32),
    }
    first = {"input_ids": np.array([[0, 37, 629]]), "use_cache_branch": np.array([False])}
    second = {"input_ids": np.array([[19]]), "use_cache_branch": np.array([True])}
    return encoder | second | cache_after(path, encoder | first, heads=8)


def with_random_weights(family: str, export: Callable[[str, Path], Feeds], path: Path) -> Feeds:
    """Export four layers with the heads of SmolLM2 or of T5, and a tokenizer of one word."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    if family == "llama":
        sizes = {"hidden_size": 384, "intermediate_size": 2048, "num_hidden_layers": 4}
        heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
        config = transformers.LlamaConfig(
            vocab_size=20480, tie_word_embeddings=True, initializer_range=0.1, **sizes, **heads
        )
        model = transformers.LlamaForCausalLM(config)
    else:
        config = transformers.T5Config(
            vocab_size=1024, num_layers=4, d_ff=256, decoder_start_token_id=0
        )
        model = transformers.T5ForConditionalGeneration(config)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, "word"))
    with tempfile.TemporaryDirectory() as repo:
        model.save_pretrained(repo)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(repo)
        return export(repo, path)


MODELS: dict[str, Builder] = {
    "minilm": partial(minilm, "onnx/model.onnx"),
    "minilm-int8": partial(minilm, "onnx/model_quantized.onnx"),
    "kokoro": partial(kokoro, "onnx/model.onnx"),
    "kokoro-int8": partial(kokoro, "onnx/model_quantized.onnx"),
    "piper": piper,
    "resnet50": partial(classifier, "microsoft/resnet-50"),
    "vit": partial(classifier, "google/vit-base-patch16-224"),
    "smollm2-kv": partial(decoder_with_cache, SMOLLM, True),
    "smollm2-gqa": partial(genai_decoder, SMOLLM, "fp32"),
    "smollm2-int4": partial(genai_decoder, SMOLLM, "int4"),
    "smollm2-cuda-fp16": partial(genai_decoder, SMOLLM, "fp16", device="cuda"),
    "smollm2-cuda-int4": partial(genai_decoder, SMOLLM, "int4", device="cuda"),
    "t5-merged": partial(t5_merged, "google-t5/t5-small"),
    "small-kv": partial(with_random_weights, "llama", lambda r, p: decoder_with_cache(r, True, p)),
    "small-gqa": partial(with_random_weights, "llama", lambda r, p: genai_decoder(r, "fp32", p)),
    "small-int4": partial(with_random_weights, "llama", lambda r, p: genai_decoder(r, "int4", p)),
    "small-merged": partial(with_random_weights, "t5", t5_merged),
}


DOWNLOADS = list(MODELS)[:5]


def build(name: str, folder: Path) -> Path:
    path = folder / name / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path.with_suffix(".inputs.npz"), **MODELS[name](path))
    return path


if __name__ == "__main__":
    if len(sys.argv) < 3 or not set(sys.argv[2:]) <= set(MODELS):
        sys.exit(f"usage: python -m tests.models.real DIR {{{','.join(MODELS)}}}...")
    for chosen in sys.argv[2:]:
        print(build(chosen, Path(sys.argv[1])))
