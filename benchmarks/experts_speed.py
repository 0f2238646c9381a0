"""The two grouped matmuls of a layer of experts, packed against torch's bf16, in the same run.

Tokens go to experts at random. Several routings take turns, so that the weights are not left in the cache.
"""

import functools
import statistics

import torch
from timing import microseconds, randn, require_gpu, spread_scales

from mx_tensor import MXInferenceConfig
from mx_tensor.workflow.weights import cast_weight

# Experts, how many are active, and the N and K of each projection.
LAYERS = {"gpt-oss-20b": (32, 4, [(5760, 2880), (2880, 2880)]), "Qwen3-30B-A3B": (128, 8, [(1536, 2048), (2048, 768)])}
MODES = [("mxfp4", None), ("nvfp4", None), ("mxfp4", "mxfp8"), ("mxfp8", "mxfp8")]
TOKENS = (1, 16, 64, 256, 1024, 4096)


def offsets_for(tokens: int, experts: int, active: int, is_uneven: bool) -> torch.Tensor:
    """If uneven, half of the experts get no token, and the others' popularity falls as in Zipf's law."""
    rank = torch.randperm(experts, device="cuda") + 1
    popularity = (rank <= experts // 2) / rank if is_uneven else torch.ones(experts, device="cuda")
    chosen = popularity.expand(tokens, -1).multinomial(active)
    return chosen.flatten().bincount(minlength=experts).cumsum(0).int()


def matmuls(inputs: list[torch.Tensor], stacks: list[torch.Tensor], offsets: torch.Tensor) -> None:
    for x, stack in zip(inputs, stacks, strict=True):
        torch._grouped_mm(x, stack, offsets)


def speed_up(tokens: int, active: int, both: list[list[torch.Tensor]], is_uneven: bool = False) -> float:
    """`both` has the dense stacks and the packed ones."""
    inputs = [randn(tokens * active, stack.shape[1]) for stack in both[0]]
    routings = [offsets_for(tokens, len(both[0][0]), active, is_uneven) for _ in range(8 if tokens < 1024 else 2)]
    calls = [[functools.partial(matmuls, inputs, stacks, ends) for ends in routings] for stacks in both]
    rounds = [[microseconds(each, 2) for each in calls] for _ in range(3)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    return theirs / ours


def print_row(label: str, active: int, *both: list[torch.Tensor]) -> None:
    ratios = [*(speed_up(tokens, active, [*both]) for tokens in TOKENS), speed_up(TOKENS[-1], active, [*both], True)]
    print(f"{label:24}", *(f"{ratio:5.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    require_gpu()
    torch.manual_seed(0)
    for name, (experts, active, shapes) in LAYERS.items():
        print(f"{name:24}", *(f"{tokens:5}" for tokens in TOKENS), f"{TOKENS[-1]}, uneven")
        # Each expert is [N, K] in memory, which is the faster order for torch too.
        dense = [(randn(experts, n, k) * 0.02).mT for n, k in shapes]
        for weight, activation in MODES:
            config = MXInferenceConfig(weight=weight, activation=activation)
            packed = [cast_weight(stack.mT, 2, config).mT for stack in dense]
            packed = [spread_scales(stack) if weight == "mxfp4" else stack for stack in packed]
            print_row(f"{weight} x {activation or 'bf16'}", active, dense, packed)
            if (weight, activation) == MODES[0]:
                print_row("  the input's gradient", active, *([s.mT for s in stacks] for stacks in (dense, packed)))
