"""Attention over MX keys and values, and generation with an MXCache, against bf16. Name some parts, or get them all."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timing import best_seconds, chosen_parts, microseconds, randn, require_gpu, seconds

import mx_tensor
from mx_tensor import to_mx

BATCH, CONTEXT = 8, 32768
FORMATS = {"MXFP8": ("mxfp8", "mxfp8"), "MXFP4": ("mxfp4", "mxfp4"), "MXFP6/MXFP4": ("mxfp6", "mxfp4")}
# Heads of queries, heads of keys, and their width.
HEADS = [(32, 8, 128), (64, 8, 128), (28, 4, 128), (16, 16, 128), (64, 8, 64), (16, 4, 256)]


def calls_for(heads: tuple[int, int, int], tokens: int, positions: int = 1) -> dict[str, Callable[[], torch.Tensor]]:
    q, (k, v) = randn(BATCH, heads[0], positions, heads[2]), randn(2, BATCH, heads[1], tokens, heads[2])
    operands = {"bf16": (k, v)} | {name: (to_mx(k, of_k), to_mx(v, of_v)) for name, (of_k, of_v) in FORMATS.items()}
    attend = functools.partial(F.scaled_dot_product_attention, q, is_causal=positions > 1, enable_gqa=True)
    for name in FORMATS:
        got, want = attend(*operands[name])[0].float(), attend(*(t.dequantize() for t in operands[name]))[0].float()
        if not (error := (got - want).norm() / want.norm()) < 0.01:
            raise RuntimeError(f"{name} is wrong by {error} for {heads}")
    return {name: functools.partial(attend, *pair) for name, pair in operands.items()}


def show(label: str, times: dict[str, float], unit: str = "us") -> None:
    ratios = ", ".join(f"{name} {times['bf16'] / times[name]:.2f}x" for name in FORMATS)
    print(f"{label}: bf16 {times['bf16']:.1f} {unit}, {ratios}", flush=True)


def long() -> None:
    print(f"One token at batch {BATCH} over {CONTEXT} tokens, by graph replay")
    for heads in HEADS:
        times = {name: microseconds([call], 4) for name, call in calls_for(heads, CONTEXT).items()}
        show("{} and {} heads of {}".format(*heads), times)


def short() -> None:
    # Copies, so that no operand is still in the L2 cache when its turn comes again.
    copies = [calls_for(HEADS[0], 512) for _ in range(24)]
    show("512 tokens, by graph replay", {name: microseconds([each[name] for each in copies]) for name in copies[0]})
    works: list[Any] = [lambda name=name: [each[name]() for each in copies * 10] for name in copies[0]]
    times = [each / (10 * len(copies)) * 1e6 for each in best_seconds(works, 5)]
    show("512 tokens, eager calls on the wall clock", dict(zip(copies[0], times, strict=True)))


def prefill() -> None:
    calls = calls_for(HEADS[0], CONTEXT, CONTEXT)
    times = [1e3 * each for each in best_seconds(list(calls.values()), 1)]
    show(f"A causal prompt of {CONTEXT} tokens at batch {BATCH}", dict(zip(calls, times, strict=True)), "ms")
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated() + calls["MXFP8"]().nbytes
    print(f"It takes {(torch.cuda.max_memory_allocated() - held) / 1e6:.0f} MB beside its operands and its output")


def generate() -> None:
    import transformers
    from shaped_models import build

    model = build("Llama-3-8B", mx_tensor.MXInferenceConfig(weight="mxfp4"), max_position_embeddings=2 * CONTEXT)
    report, config, steps = mx_tensor.optimize_for_generation_(model), model.config, 48
    tokens = torch.randint(1000, (BATCH, CONTEXT + 1), device="cuda")
    print(f"Llama-3-8B's shape in MXFP4, batch {BATCH}. In place of a prompt, the cache gets {CONTEXT} random tokens.")

    def call(cache: Any, count: int) -> None:
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        model.generate(tokens, attention_mask=torch.ones_like(tokens), past_key_values=cache, **options)
        cache.crop(-count)

    rates = {}
    for name in ("bf16", "MXFP8", "MXFP6/MXFP4"):
        keys, values = FORMATS.get(name, ("", ""))
        cache = (
            mx_tensor.MXCache(config, keys=keys, values=values) if keys else transformers.DynamicCache(config=config)
        )
        gc.collect()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_allocated()
        for index in range(config.num_hidden_layers):
            cache.update(*randn(2, BATCH, config.num_key_value_heads, CONTEXT, config.head_dim), index)
        size = torch.cuda.memory_allocated() - before
        torch.cuda.reset_peak_memory_stats()
        seconds(functools.partial(call, cache, 4))
        # The difference leaves out the first token, which the model computes the ordinary way.
        more, fewer = best_seconds([functools.partial(call, cache, count) for count in (steps + 4, 4)], 2)
        rates[name], peak = BATCH * steps / (more - fewer), torch.cuda.max_memory_allocated()
        figures = f"{rates[name]:.0f} tokens/s, {rates[name] / rates['bf16']:.2f}x; {steps + 4} tokens in {more:.2f} s"
        print(f"{name} cache: {figures}; {size / 1e9:.1f} GB, peak {peak / 1e9:.1f} GB; {report.last_call}", flush=True)
        del cache


if __name__ == "__main__":
    parts = chosen_parts(__doc__, long, short, prefill, generate)
    require_gpu()
    for part in parts:
        part()
        torch.cuda.empty_cache()
