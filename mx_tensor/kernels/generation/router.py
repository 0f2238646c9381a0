"""Choosing each token's experts."""

import torch
import triton
import triton.language as tl

from ..common.launch import Launch
from ..common.primitives import let_next_kernel_start, narrow, wait_for_inputs, widen


@triton.jit
def _route(
    LOGITS: tl.tensor,
    CHOSEN: tl.tensor,
    WEIGHTS: tl.tensor,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    TOP_K: tl.constexpr,
    AMONG_CHOSEN: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0), tl.arange(0, TILE)
    wait_for_inputs()
    let_next_kernel_start()
    logits = widen(tl.load(LOGITS + token * EXPERTS + expert, expert < EXPERTS, float("-inf")))
    # As in torch.topk, a NaN is the largest, so it reaches the output. Of equals, the first wins.
    order = tl.where(logits != logits, float("inf"), logits)
    rank = tl.full((TILE,), TOP_K, tl.int32)
    for k in tl.static_range(TOP_K):
        is_free = rank == TOP_K
        best = tl.max(tl.where(is_free, order, float("-inf")), 0)
        rank = tl.where(expert == tl.min(tl.where(is_free & (order == best), expert, TILE), 0), k, rank)
    is_chosen, shares = rank < TOP_K, tl.exp(logits - tl.max(order, 0))
    if AMONG_CHOSEN:
        shares = tl.where(is_chosen, shares, 0.0)
    tl.store(CHOSEN + token * TOP_K + rank, expert, is_chosen)
    tl.store(WEIGHTS + token * TOP_K + rank, narrow(shares / tl.sum(shares, 0), WEIGHTS.dtype.element_ty), is_chosen)


def route(logits: torch.Tensor, top_k: int, among_chosen: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The experts with the highest logits, and their shares of a softmax over all or `among_chosen`."""
    tokens, experts = logits.shape
    chosen, weights = logits.new_empty(tokens, top_k, dtype=torch.int64), logits.new_empty(tokens, top_k)
    constants = {"EXPERTS": experts, "TILE": triton.next_power_of_2(experts), "TOP_K": top_k}
    launch = Launch(
        _route, (tokens,), logits.device, **constants, AMONG_CHOSEN=among_chosen, num_warps=1, launch_pdl=True
    )
    launch(logits, chosen, weights)
    return chosen, weights
