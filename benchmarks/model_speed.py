"""Whole transformers models on the wall clock, against bf16 in the same run. Name some parts, or get them all.

Where two models are compared, they take turns, and each figure is the best of several.
"""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
import transformers
from shaped_models import build
from timing import best_seconds, chosen_parts, randn, require_gpu, seconds

from mx_tensor import MXInferenceConfig, MXTrainingConfig, optimize_for_generation_

PROMPT, LLAMA = 512, "Llama-3-8B"
FP4, FP8 = MXInferenceConfig(weight="mxfp4"), MXInferenceConfig(weight="mxfp8")
FORMATS = {
    "bf16": None,
    "MXFP4": FP4,
    "MXFP4, MXFP8 head": {"lm_head": FP8, "*": FP4},
    "NVFP4": MXInferenceConfig(weight="nvfp4"),
    "MXFP4 experts, MXFP8 head": {"lm_head": FP8, "*.experts": FP4},
}
OPTIMIZED = {
    LLAMA: ("MXFP4", "MXFP4, MXFP8 head", "NVFP4", "bf16"),
    "Qwen2.5-7B": ("MXFP4", "MXFP4, MXFP8 head", "bf16"),
    "gpt-oss-20b": ("MXFP4 experts, MXFP8 head", "bf16"),
}


def generation(model: Any, batch: int, new_tokens: int, **options: Any) -> Callable[[], object]:
    x = torch.randint(1000, (batch, PROMPT), device="cuda")
    options |= {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0}
    return functools.partial(model.generate, x, attention_mask=torch.ones_like(x), **options)


def tokens_a_second(models: list[Any], batch: int, steps: int, rounds: int = 3, **options: Any) -> list[float]:
    """From the difference of a long and a short call, so that the prompt does not count."""
    times = best_seconds([generation(model, batch, n, **options) for model in models for n in (steps + 4, 4)], rounds)
    return [batch * steps / (long - short) for long, short in zip(times[::2], times[1::2], strict=True)]


def show(work: str, unit: str, dense: float, ours: float) -> None:
    ratio = dense / ours if unit == "ms" else ours / dense
    print(f"{work}: {dense:.1f} -> {ours:.1f} {unit}, {ratio:.2f}x", flush=True)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def optimized() -> None:
    print("After optimize_for_generation_: tokens a second at batch 1 and 16, and the first call of 100 tokens")
    for name, formats in OPTIMIZED.items():
        for label in formats:
            free_memory()
            model = build(name, FORMATS[label])
            for compile in (False, True) if "head" in label else (False,):
                report = optimize_for_generation_(model, compile=compile)
                torch.cuda.reset_peak_memory_stats()
                first, peak = seconds(generation(model, 1, 100)), torch.cuda.max_memory_allocated()
                one, sixteen = (tokens_a_second([model], batch, 96)[0] for batch in (1, 16))
                figures = f"{one:.0f}, {sixteen:.0f}; {first:.1f} s in {peak / 1e9:.1f} GB; {report.last_call}"
                print(f"{name}, {label}{', compile=True' * compile}: {figures}", flush=True)
            del model


def eager() -> None:
    pair = [build(LLAMA), build(LLAMA, FP4)]
    for batch in (1, 16):
        show(f"generate, MXFP4, batch {batch}", "tokens/s", *tokens_a_second(pair, batch, 24, rounds=6))
    x = torch.randint(1000, (1, PROMPT), device="cuda")
    times = best_seconds([functools.partial(model, x, logits_to_keep=1) for model in pair], 20)
    show(f"prefill of {PROMPT} tokens, MXFP4", "ms", *(1e3 * each for each in times))


def static() -> None:
    pair = [build(LLAMA), build(LLAMA, FP4)]
    rates = [tokens_a_second([model], 1, 96, rounds=4, cache_implementation="static")[0] for model in pair]
    show("generate with a static cache, compiled by transformers, MXFP4", "tokens/s", *rates)


def step_of(model: Any, tokens: int) -> Callable[[], object]:
    """Forward and backward through the layers, in sequences of at most 2048 tokens."""
    x, grad = (randn(tokens, model.config.hidden_size).unflatten(0, (-1, min(tokens, 2048))) for _ in range(2))

    def step() -> None:
        with torch.enable_grad():
            model.model(inputs_embeds=x.detach().requires_grad_(), use_cache=False).last_hidden_state.backward(grad)
        model.zero_grad()

    return step


def training() -> None:
    for work, config, counts in [
        ("frozen MXFP4", FP4, [512]),
        ("MXTrainingConfig()", MXTrainingConfig(), [2048, 8192]),
    ]:
        pair = [build(LLAMA, each, num_hidden_layers=8).train() for each in (None, config)]
        for model in pair if config is FP4 else ():
            model.requires_grad_(False)
        for tokens in counts:
            times = best_seconds([step_of(model, tokens) for model in pair], 12)
            show(f"a step through 8 layers, {work}, {tokens} tokens", "ms", *(1e3 * each for each in times))


if __name__ == "__main__":
    parts = chosen_parts(__doc__, optimized, eager, static, training)
    require_gpu()
    print(f"transformers {transformers.__version__}")
    for part in parts:
        part()
        free_memory()
