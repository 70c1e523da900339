"""Decoder families as onnxruntime-genai's builder exports them, with four layers of random weights:

    python -m tests.models.families DIR [NAME...]

Each is written to DIR/NAME/model.onnx. It needs torch, transformers 5 and onnxruntime-genai.
"""

import os
import runpy
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

WORDS, WINDOW = 200, 128
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0),
}
_QWEN35_TEXT = _SIZES | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64}
_QWEN3VL_TEXT = _SIZES | {
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
_QWEN3VL_VISION = _VISION | {"deepstack_visual_indexes": [0]}
_LFM2_LAYERS = {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}

FAMILIES = {
    "llama": ("LlamaForCausalLM", _SIZES),
    "qwen3": ("Qwen3ForCausalLM", _SIZES | {"head_dim": 128}),
    "gemma2": ("Gemma2ForCausalLM", _SIZES | {"head_dim": 32, "sliding_window": WINDOW}),
    "lfm2": ("Lfm2ForCausalLM", _SIZES | _LFM2_LAYERS),
    "qwen35": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": _QWEN35_TEXT, "vision_config": _VISION},
    ),
    "qwen3vl": (
        "Qwen3VLForConditionalGeneration",
        {"text_config": _QWEN3VL_TEXT, "vision_config": _QWEN3VL_VISION},
    ),
}
"""The class in transformers, and its configuration."""


def export(architecture, settings, folder, precision="fp32", options=()):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, architecture)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, "word"))
    with tempfile.TemporaryDirectory() as repo:
        model(model.config_class(**settings)).save_pretrained(repo)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(repo)
        sys.argv = ["builder", "-i", repo, "-o", str(folder), "-c", f"{repo}/cache", "-e", "cpu"]
        sys.argv += ["-p", precision, "--extra_options", "hf_token=false", "exclude_embeds=false"]
        sys.argv += options
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


if __name__ == "__main__":
    destination, *names = sys.argv[1:]
    for name in names or FAMILIES:
        export(*FAMILIES[name], Path(destination, name))
