"""Decoder families as Optimum exports them, with two layers of random weights:

    python -m tests.models.optimum DIR [NAME...]

Each is written to DIR/NAME/model.onnx. It needs torch, transformers 4.57 and optimum-onnx.
"""

import os
import sys
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

WORDS, WINDOW = 200, 24
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0),
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}

FAMILIES = {
    "bloom": {},
    "codegen": {"rotary_dim": 4},
    "cohere": _LLAMA,
    "falcon": {},
    "gemma": _LLAMA | {"head_dim": 8},
    "gemma2": _LLAMA | {"head_dim": 8, "sliding_window": WINDOW},
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "num_layers": 2,
        "window_size": WINDOW,
    },
    "gpt_neox": {"intermediate_size": 48},
    "gptj": {"rotary_dim": 4},
    "granite": _LLAMA,
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": WINDOW},
    "mpt": {"max_seq_len": 256},
    "olmo2": _LLAMA,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "phi": {"intermediate_size": 48},
    "phi3": _LLAMA | {"original_max_position_embeddings": 256},
    "qwen3": _LLAMA | {"head_dim": 8},
}
"""Each family's settings, besides `_SIZES`."""


def export(family, folder):
    import torch
    import transformers
    from optimum.exporters.onnx import onnx_export_from_model

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    onnx_export_from_model(model, folder, task="text-generation-with-past", do_validation=False)


if __name__ == "__main__":
    destination, *names = sys.argv[1:]
    for name in names or FAMILIES:
        export(name, Path(destination, name))
