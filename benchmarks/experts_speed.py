"""The two grouped matmuls of an expert layer of gpt-oss-20b's shape, in 4 bits against torch's bf16, in the same run.

Tokens go to experts at random. Eight routings take turns, so that the weights are not left in the cache.
"""

import functools
import statistics

import torch
from timing import microseconds, randn, require_gpu

from mx_tensor import to_mx

EXPERTS, ACTIVE, WIDTH = 32, 4, 2880
TOKENS = (1, 4, 16, 64, 256, 1024, 4096)


def offsets_for(tokens: int) -> torch.Tensor:
    chosen = torch.rand(tokens, EXPERTS, device="cuda").topk(ACTIVE).indices
    return chosen.flatten().bincount(minlength=EXPERTS).cumsum(0).int()


def matmuls(inputs: list[torch.Tensor], stacks: list[torch.Tensor], offsets: torch.Tensor) -> None:
    for x, stack in zip(inputs, stacks, strict=True):
        torch._grouped_mm(x, stack, offsets)


def compare(tokens: int, dense: list[torch.Tensor], packed: list[torch.Tensor]) -> str:
    inputs = [randn(tokens * ACTIVE, stack.shape[1]) for stack in dense]
    routings = [offsets_for(tokens) for _ in range(8 if tokens < 1024 else 2)]
    calls = [[functools.partial(matmuls, inputs, stacks, ends) for ends in routings] for stacks in (dense, packed)]
    rounds = [[microseconds(each, 2) for each in calls] for _ in range(3)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    return f"{tokens:>6}  {theirs:>8.0f}  {ours:>9.0f}  {theirs / ours:>8.2f}"


if __name__ == "__main__":
    require_gpu()
    torch.manual_seed(0)
    # Each expert is [N, K] in memory, which is the faster order for torch too.
    dense = [(randn(EXPERTS, n, WIDTH) * 0.02).mT for n in (2 * WIDTH, WIDTH)]
    for fmt, rounding in (("mxfp4", "rne"), ("nvfp4", None)):
        packed = [to_mx(stack, fmt, rounding, axis=1) for stack in dense]
        print(f"tokens  bf16, us  {fmt}, us  speed-up")
        for count in TOKENS:
            print(compare(count, dense, packed), flush=True)
        print("the input's gradient")
        for count in (16, 1024, 4096):
            print(compare(count, *([stack.mT for stack in stacks] for stacks in (dense, packed))), flush=True)
