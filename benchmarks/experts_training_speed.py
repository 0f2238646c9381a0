"""Forward and backward of a layer of experts in MXFP8 against bf16's torch._grouped_mm, in the same run.

It times the two projections alone, and transformers' whole module, uncompiled. Tokens go to experts at random.
"""

import importlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from timing import chosen_parts, randn, require_gpu
from training_speed import eager_microseconds, pair_of, step_of

from mx_tensor.training.grouped_matmuls import Train

TOKENS = 8192
Step = Callable[[], object]


def experts_of(folder: str, family: str, **sizes: int) -> Any:
    config = getattr(transformers, f"{family}Config")(experts_implementation="grouped_mm", **sizes)
    modeling = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    with torch.device("meta"):
        experts = getattr(modeling, f"{family}Experts")(config).bfloat16()
    experts.load_state_dict({name: randn(*p.shape) * 0.02 for name, p in experts.named_parameters()}, assign=True)
    return experts


def projections_step(experts: Any, ends: torch.Tensor, rows: int) -> Step:
    recipes, is_transposed = getattr(experts, "mx_projection_recipes", None), experts.is_transposed
    stacks = {name: getattr(experts, name) for name in ("gate_up_proj", "down_proj")}
    widths = {name: stack.shape[1:] if is_transposed else stack.shape[:0:-1] for name, stack in stacks.items()}
    operands = {name: [randn(rows, width) for width in pair] for name, pair in widths.items()}

    def step() -> None:
        for name, (x, grad) in operands.items():
            leaf, stack = x.detach().requires_grad_(), stacks[name]
            if recipes is None:
                out = torch._grouped_mm(leaf, stack if is_transposed else stack.mT, ends)
            else:
                out = Train.apply(leaf, stack, ends, is_transposed, recipes[name], True)
            torch.autograd.grad(out, (leaf, stack), grad)

    return step


def steps_of(experts: Any) -> Iterator[tuple[str, list[Step]]]:
    """Each kind of work, in bf16 and in MX."""
    pair, count, width = pair_of(experts), len(experts.down_proj), experts.config.hidden_size
    shares, chosen = randn(TOKENS, count).topk(experts.config.num_experts_per_tok)
    ends = chosen.flatten().bincount(minlength=count).cumsum(0).int()
    yield "projections", [projections_step(each, ends, chosen.numel()) for each in pair]
    tensors = randn(TOKENS, width), randn(TOKENS, width), chosen, shares.softmax(1)
    yield "module", [step_of(each, *tensors) for each in pair]


def compare(name: str, experts: Any) -> None:
    for work, steps in steps_of(experts):
        rounds = [[eager_microseconds(step, 4) for step in steps] for _ in range(3)]
        dense, mx = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}, {work}: {dense / 1e3:.2f} -> {mx / 1e3:.2f} ms, {dense / mx:.2f}x", flush=True)


def gpt_oss() -> None:
    sizes = {"num_local_experts": 32, "num_experts_per_tok": 4, "hidden_size": 2880, "intermediate_size": 2880}
    compare("gpt-oss-20b", experts_of("gpt_oss", "GptOss", **sizes))


def qwen() -> None:
    sizes = {"num_experts": 128, "num_experts_per_tok": 8, "hidden_size": 2048, "moe_intermediate_size": 768}
    compare("Qwen3-30B-A3B", experts_of("qwen3_moe", "Qwen3Moe", **sizes))


def mixtral() -> None:
    sizes = {"num_local_experts": 8, "num_experts_per_tok": 2, "hidden_size": 4096, "intermediate_size": 14336}
    compare("Mixtral-8x7B", experts_of("mixtral", "Mixtral", **sizes))


def main() -> None:
    parts = chosen_parts(__doc__, gpt_oss, qwen, mixtral)
    require_gpu()
    torch.manual_seed(0)
    torch.set_grad_enabled(True)
    # Waking autograd's thread can take milliseconds, which a model pays once a step and this would pay for each layer.
    torch.autograd.set_multithreading_enabled(False)
    for part in parts:
        part()


if __name__ == "__main__":
    main()
