"""Speed-up of packed weights over float32 on a CPU, in the same run. Name some parts, or get them all.

The two take turns, and each figure is the ratio of their best times. Set MX_TENSOR_CPU=avx2 to time that alone.
"""

import copy
import functools

import torch
import torch.nn.functional as F
from timing import best_seconds, chosen_parts

from mx_tensor import Format, MXInferenceConfig, explain_route, quantize_, to_mx

WIDTH = 4096
TOKENS = (1, 2, 4, 8, 9, 16, 64, 256, 1024)
BYTES_IN_ROTATION = 150_000_000
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def in_turn(x: torch.Tensor, weights: list[torch.Tensor]) -> None:
    for weight in weights:
        F.linear(x, weight)


def layers() -> None:
    """With few tokens, copies of the weight take turns, so that none is still cached when it is reused."""
    dense = torch.randn(WIDTH, WIDTH) * 0.02
    weights = {"float32": dense} | {str(fmt): to_mx(dense, fmt) for fmt in Format}
    sizes = {name: getattr(weight, "qdata", weight).nbytes for name, weight in weights.items()}
    copies = {name: [w.clone() for _ in range(-(-BYTES_IN_ROTATION // sizes[name]))] for name, w in weights.items()}
    print(f"{WIDTH} x {WIDTH}, by {explain_route(dense, weights['mxfp4'])}")
    for threads in (1, 2):
        torch.set_num_threads(threads)
        print(f"| threads | tokens | float32, ms | {' | '.join(list(weights)[1:])} |")
        for m in TOKENS:
            x, used = torch.randn(m, WIDTH), [each[: None if m <= 16 else 1] for each in copies.values()]
            times = best_seconds([functools.partial(in_turn, x, each) for each in used], 7 if m <= 256 else 3)
            theirs, *ours = (seconds / len(each) for seconds, each in zip(times, used, strict=True))
            print(f"| {threads} | {m} | {theirs * 1e3:.2f} |", *(f"{theirs / each:.2f} |" for each in ours), flush=True)


def casts() -> None:
    torch.set_num_threads(1)
    x = torch.randn(WIDTH, WIDTH).bfloat16()
    print("GB/s of bf16 on one thread\n| format | to_mx | dequantize |")
    for fmt in Format:
        times = best_seconds([functools.partial(to_mx, x, fmt), to_mx(x, fmt).dequantize], 5)
        print(f"| {fmt} |", *(f"{x.nbytes / seconds / 1e9:.1f} |" for seconds in times), flush=True)


def generation() -> None:
    import transformers

    models = [transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)]
    for fmt in ("mxfp4", "nvfp4", "mxfp6", "mxfp8"):
        quantize_(model := copy.deepcopy(models[0]), MXInferenceConfig(weight=fmt))
        models.append(model)
    prompt, count = torch.arange(1000, 1032)[None], 48
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": count, "min_new_tokens": count}
    print(f"{MODEL}, tokens a second, with a prompt of 32\n| threads | float32 | mxfp4 | nvfp4 | mxfp6 | mxfp8 |")
    for threads in (1, 2):
        torch.set_num_threads(threads)
        times = best_seconds([functools.partial(model.generate, prompt, **options) for model in models], 3)
        print(f"| {threads} |", *(f"{count / seconds:.1f} |" for seconds in times), flush=True)


if __name__ == "__main__":
    parts = chosen_parts(__doc__, layers, casts, generation)
    torch.set_grad_enabled(False)
    print(f"torch {torch.__version__}")
    for part in parts:
        part()
