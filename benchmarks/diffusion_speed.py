"""One denoising step of a transformer with FLUX.1's shape, on the wall clock. Name some parts, or get them all.

The models have the same random weights and take turns, and each time is the best of several. A step has 4096 image
tokens, which is 1024 x 1024 pixels, and 512 of text. Memory is a model's own weights and the peak of its step.
"""

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from timing import best_seconds, require_gpu, seconds
from torch import nn

from mx_tensor import MXInferenceConfig, quantize_

FORMATS = {
    "MXFP8 x MXFP8": MXInferenceConfig(weight="mxfp8", activation="mxfp8"),
    "MXFP4 x MXFP8": MXInferenceConfig(weight="mxfp4", activation="mxfp8"),
}
TINY = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 64}
ROUNDS = 5

Models, Inputs = dict[str, Any], dict[str, torch.Tensor]


def build(device: str, **changes: int) -> Models:
    """The class's defaults are FLUX.1's shape."""
    with torch.device("meta"):
        dense = diffusers.FluxTransformer2DModel(guidance_embeds=True, **changes).bfloat16()
    for name, p in dense.to_empty(device=device).eval().named_parameters():
        if p.ndim == 2:
            p.normal_(std=p.shape[1] ** -0.5)
        else:
            p.fill_(name.endswith("weight"))  # Norms have ones, and biases zeros.
    models = {"bf16": dense}
    for label, config in FORMATS.items():
        # The copy shares the dense tensors, until quantize_ replaces them.
        models[label] = copy.deepcopy(dense, {id(p): p for p in dense.parameters()})
        quantize_(models[label], config)
    return models


def inputs_for(model: Any, side: int, text_tokens: int) -> Inputs:
    config, like = model.config, {"device": model.device, "dtype": torch.bfloat16}
    return {
        "hidden_states": torch.randn(1, side * side, config.in_channels, **like),
        "encoder_hidden_states": torch.randn(1, text_tokens, config.joint_attention_dim, **like),
        "pooled_projections": torch.randn(1, config.pooled_projection_dim, **like),
        "timestep": torch.full([1], 0.5, **like),
        "guidance": torch.full([1], 3.5, **like),
        "img_ids": torch.cartesian_prod(*(torch.arange(n, **like) for n in (1, side, side))),
        "txt_ids": torch.zeros(text_tokens, 3, **like),
    }


def gigabytes(model: Any, step: Callable[[], object]) -> str:
    weights = model.get_memory_footprint() / 1e9
    if model.device.type != "cuda":
        return f"weights {weights:.2g} GB"
    torch.cuda.reset_peak_memory_stats()
    others = torch.cuda.memory_allocated() / 1e9 - weights
    step()
    return f"weights {weights:.1f} GB, peak {torch.cuda.max_memory_allocated() / 1e9 - others:.1f} GB"


def whole_step(models: Models, inputs: Inputs, *, compiled: bool, fused: bool) -> None:
    torch.compiler.reset()  # The blocks of all the models count towards one limit on recompiling.
    for model in models.values():
        (model.fuse_qkv_projections if fused else model.unfuse_qkv_projections)()
        if compiled:
            model.compile_repeated_blocks(fullgraph=True, dynamic=False)
    steps = [functools.partial(model, **inputs) for model in models.values()]
    with torch.compiler.set_stance("default" if compiled else "force_eager"):
        firsts = [seconds(step) for step in steps]
        times, want = best_seconds(steps, ROUNDS), steps[0]().sample.float()
        for (label, model), step, first, time in zip(models.items(), steps, firsts, times, strict=True):
            error = (step().sample - want).norm() / want.norm()
            figures = f"{1e3 * time:.1f} ms, {times[0] / time:.2f}x; {gigabytes(model, step)}"
            print(f"  {label}: {figures}; first step {first:.1f} s; relative error {error:.3f}", flush=True)


def linear_layers(models: Models, inputs: Inputs) -> None:
    """A step's linear layers alone, on random inputs, by their rows. Nothing else in a step is any faster in MX."""
    for model in models.values():
        model.unfuse_qkv_projections()
    dense, shapes = models["bf16"], {}
    names = {layer: name for name, layer in dense.named_modules() if isinstance(layer, nn.Linear)}
    hooks = [layer.register_forward_pre_hook(lambda m, x: shapes.update({names[m]: x[0].shape})) for layer in names]
    with torch.compiler.set_stance("force_eager"):
        dense(**inputs)
    for hook in hooks:
        hook.remove()
    xs = {shape: torch.randn(shape, device=dense.device, dtype=dense.dtype) for shape in set(shapes.values())}

    def call_all(calls: list[tuple[nn.Module, torch.Tensor]]) -> None:
        for layer, x in calls:
            layer(x)

    for rows in sorted({shape[:-1].numel() for shape in xs}):
        chosen = {name: xs[shape] for name, shape in shapes.items() if shape[:-1].numel() == rows}
        calls = [[(model.get_submodule(name), x) for name, x in chosen.items()] for model in models.values()]
        times = best_seconds([functools.partial(call_all, each) for each in calls], ROUNDS)
        figures = (f"{label} {1e3 * t:.1f} ms, {times[0] / t:.2f}x" for label, t in zip(models, times, strict=True))
        print(f"  {len(chosen)} layers with M = {rows}: {'; '.join(figures)}", flush=True)


PARTS: dict[str, Callable[[Models, Inputs], None]] = {
    "eager": functools.partial(whole_step, compiled=False, fused=False),
    "eager_fused": functools.partial(whole_step, compiled=False, fused=True),
    "linear": linear_layers,
    "compiled": functools.partial(whole_step, compiled=True, fused=False),
    "compiled_fused": functools.partial(whole_step, compiled=True, fused=True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--tiny", action="store_true", help="try the script on a CPU, with a tiny model")
    options = parser.parse_args()
    if unknown := set(parts := options.parts or PARTS) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    if not options.tiny:
        require_gpu()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    print(f"diffusers {diffusers.__version__}", flush=True)
    models = build("cpu", **TINY) if options.tiny else build("cuda")
    inputs = inputs_for(models["bf16"], *((4, 8) if options.tiny else (64, 512)))
    for part in parts:
        print(part, flush=True)
        PARTS[part](models, inputs)
