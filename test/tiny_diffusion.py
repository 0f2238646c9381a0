"""Small diffusers models and a pipeline, with random weights."""

import json

import pytest
import torch

from mx_tensor import MXInferenceConfig, MXTensor

diffusers = pytest.importorskip("diffusers")
accelerate = pytest.importorskip("accelerate")
W4A8, NVFP4 = MXInferenceConfig(weight="mxfp4", activation="mxfp8"), MXInferenceConfig(weight="nvfp4")
MIXED = {"*.to_out": None, "*.ff": W4A8, "*": NVFP4}


def tiny(family):
    if family == "Flux":
        sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8), "in_channels": 16}
        text = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **text)
    elif family == "Wan":  # It fuses in a way of its own, and keeps some modules in float32.
        sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "ffn_dim": 32, "freq_dim": 32, "text_dim": 32}
        model = diffusers.WanTransformer3DModel(num_layers=1, in_channels=4, out_channels=4, **sizes)
    else:
        blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
        model = diffusers.UNet2DConditionModel(
            block_out_channels=[32], layers_per_block=1, cross_attention_dim=32, **blocks
        )
    return model.eval()


@torch.no_grad()
def output(model, device="cpu"):
    generator = torch.Generator().manual_seed(0)

    def randn(*shape):
        return torch.randn(shape, generator=generator).to(device, model.dtype)

    inputs = {"timestep": torch.ones(1, device=device), "encoder_hidden_states": randn(1, 5, 32)}
    if isinstance(model, diffusers.FluxTransformer2DModel):
        inputs |= {"pooled_projections": randn(1, 32), "img_ids": randn(8, 3), "txt_ids": randn(5, 3)}
        return model(randn(1, 8, 16), **inputs).sample
    is_video = isinstance(model, diffusers.WanTransformer3DModel)
    return model(randn(1, 4, *[1] * is_video, 4, 4), **inputs).sample


def tiny_pipeline():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    clip = transformers.CLIPTextConfig(vocab_size=3, bos_token_id=0, eos_token_id=1, pad_token_id=1, **sizes)
    t5 = transformers.T5Config(vocab_size=384, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    words = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=[32], shift_factor=0.0).eval(),
        text_encoder=transformers.CLIPTextModel(clip).eval(),
        tokenizer=transformers.CLIPTokenizer(words, [], model_max_length=8),
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
        tokenizer_2=transformers.ByT5Tokenizer(),
        transformer=tiny("Flux"),
    )


def image(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    options = {"height": 8, "width": 8, "num_inference_steps": 2, "max_sequence_length": 8, "output_type": "pt"}
    return pipeline("a", generator=torch.Generator().manual_seed(0), **options).images


def packed_in(model):
    return {name: p for name, p in model.named_parameters() if isinstance(p, MXTensor)}


def assert_same(got, want):
    """The same bytes and settings in every parameter, with the packed ones frozen."""
    ours, theirs = (dict(model.named_parameters()) for model in (got, want))
    assert ours.keys() == theirs.keys() and packed_in(got).keys() == packed_in(want).keys()
    for name, p in ours.items():
        assert p.dtype == theirs[name].dtype and torch.equal(p, theirs[name]), name
        if isinstance(p, MXTensor):
            assert repr(p) == repr(theirs[name]) and not p.requires_grad
            assert all(map(torch.equal, p._parts, theirs[name]._parts)), name


def config_in(folder):
    return json.loads((folder / "config.json").read_text())
