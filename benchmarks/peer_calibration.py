"""Other libraries' calibration of MXFP4 weights, for perplexity.py to score beside ours.

Written against llmcompressor 0.15 and auto-round 0.16. Each has its own defaults, but where a comment says otherwise.
"""

import copy
from typing import Any

import torch
from torch import nn

from mx_tensor import to_mx


def llm_compressor(model: Any, tokenizer: Any, windows: list[torch.Tensor]) -> Any:
    import datasets
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    samples = datasets.Dataset.from_list(
        [{"input_ids": w[0].tolist(), "attention_mask": [1] * w.numel()} for w in windows]
    )
    recipe = GPTQModifier(targets="Linear", scheme="MXFP4A16", ignore=["lm_head"])
    return oneshot(model, processor=tokenizer, dataset=samples, recipe=recipe, num_calibration_samples=len(windows))


def auto_round(model: Any, tokenizer: Any, windows: list[torch.Tensor]) -> Any:
    from auto_round import AutoRound

    sizes = {"nsamples": len(windows), "seqlen": windows[0].numel()}
    # Its 200 steps for each block take 8 windows each by default, which is hours on a CPU.
    options = {"batch_size": 1, "act_bits": 16, "amp": False, "device_map": "cpu"}
    return AutoRound(model, tokenizer=tokenizer, scheme="MXFP4", dataset=windows, **sizes, **options).quantize()[0]


TOOLS = {"llm-compressor": llm_compressor, "auto-round": auto_round}


@torch.no_grad()
def calibrate_with(tool: str, model: Any, tokenizer: Any, windows: list[torch.Tensor]) -> None:
    """Gives `model` the weights that the tool rounded, so that none of its hooks or wrappers is scored."""
    with torch.enable_grad():
        theirs = TOOLS[tool](copy.deepcopy(model), tokenizer, windows)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and layer is not model.get_output_embeddings():
            layer.weight.copy_(theirs.get_submodule(name).weight)
            if not to_mx(layer.weight, "mxfp4", "floor").dequantize().equal(layer.weight):
                raise ValueError(f"{tool} left values in {name} that are not MXFP4, so its interface has changed")
