"""Tiny diffusion networks from diffusers, with random weights and open sizes:

    python -m tests.models.diffusion DIR [NAME...]

Each is written to DIR/NAME/model.onnx. It needs torch and diffusers. `unet-optimised` is `unet`
after onnxruntime's own optimiser, in float16, with operators that only CUDA has.
`stable-diffusion` is a whole pipeline in diffusers' own format, and is written only if it is named.
"""

import json
import os
import string
import sys
from pathlib import Path
from unittest.mock import patch

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

LATENT = {0: "batch_size", 2: "height", 3: "width"}
TEXT = {0: "batch_size", 1: "sequence_length"}


def export(network, call, inputs, path):
    """`inputs` has each input's example shape and its open axes."""
    import torch

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *values):
            return call(**dict(zip(inputs, values, strict=True)), return_dict=False)[0]

    torch.onnx.export(
        Positional().eval(),
        tuple(torch.randn(shape) for shape, _ in inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["out_sample"],
        dynamic_axes={name: axes for name, (_, axes) in inputs.items()},
        dynamo=False,
        opset_version=17,
    )


def tiny_unet():
    import diffusers

    return diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
    )


def unet(path):
    network = tiny_unet()
    inputs = {
        "sample": ((2, 4, 16, 16), LATENT),
        "timestep": ((1,), {}),
        "encoder_hidden_states": ((2, 7, 32), TEXT),
    }
    export(network, network, inputs, path)


def unet_optimised(path):
    from onnxruntime.transformers import optimizer

    fusion_attention_unet = sys.modules["fusion_attention_unet"]  # as the optimiser imports it
    unet(path)
    # It reads the number of heads in a way that numpy 2.4 refuses.
    with patch.object(fusion_attention_unet.FusionAttentionUnet, "get_num_heads", return_value=8):
        optimised = optimizer.optimize_model(str(path), "unet", opt_level=0, use_gpu=True)
    optimised.convert_float_to_float16(keep_io_types=False)
    optimised.save_model_to_file(str(path))


def vae_decoder(path):
    import diffusers

    network = diffusers.AutoencoderKL(
        block_out_channels=(32, 32, 64, 64),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
    )

    def decode(latent_sample, return_dict):
        return network.decode(latent_sample, return_dict)

    export(network, decode, {"latent_sample": ((2, 4, 8, 8), LATENT)}, path)


def sd3(path):
    import diffusers

    network = diffusers.SD3Transformer2DModel(
        sample_size=32,
        in_channels=4,
        out_channels=4,
        num_layers=4,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        caption_projection_dim=64,
        pooled_projection_dim=64,
    )
    inputs = {
        "hidden_states": ((2, 4, 16, 16), LATENT),
        "encoder_hidden_states": ((2, 7, 32), TEXT),
        "pooled_projections": ((2, 64), {0: "batch_size"}),
        "timestep": ((2,), {0: "batch_size"}),
    }
    export(network, network, inputs, path)


def stable_diffusion(path):
    """Save a whole pipeline beside `path`, as diffusers does, for Optimum to export."""
    import diffusers
    import transformers

    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    words = {word: k for k, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    (vocabulary := path.with_name("vocab.json")).write_text(json.dumps(words))
    (merges := path.with_name("merges.txt")).write_text("#version: 0.2\n")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    text = transformers.CLIPTextConfig(vocab_size=len(words), num_hidden_layers=2, **sizes)
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(32,)),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer(vocabulary, merges, model_max_length=77),
        unet=tiny_unet(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(path.parent)


NETWORKS = {"unet": unet, "unet-optimised": unet_optimised, "vae-decoder": vae_decoder, "sd3": sd3}

if __name__ == "__main__":
    import torch

    destination, *names = sys.argv[1:]
    for name in names or NETWORKS:
        torch.manual_seed(0)
        Path(destination, name).mkdir(parents=True, exist_ok=True)
        build = (NETWORKS | {"stable-diffusion": stable_diffusion})[name]
        build(Path(destination, name, "model.onnx"))
