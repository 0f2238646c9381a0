"""The forward of transformers' decorated experts, whether they are packed or in training."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..torch_internals import grouped_mm
from .internals import apply_expert_norm, apply_gate, has_expert_norm


class Groups(NamedTuple):
    """Of rows that are sorted by expert."""

    ends: torch.Tensor
    """The running total of their sizes, in int32. Rows past the last have no expert."""
    chosen: torch.Tensor
    """The expert of each row."""


Project = Callable[[Any, str, torch.Tensor, Groups], torch.Tensor]
"""Takes the module and the name of a stack. Multiplies each row by its expert's matrix, and adds the bias."""


def mix(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor, project: Project
) -> torch.Tensor:
    """Sorts the tokens by expert, so that each projection is one grouped matmul. Nothing is read by the host."""
    (tokens, top_k), count = top_k_index.shape, experts.down_proj.shape[0]
    chosen, order = top_k_index.flatten().sort(stable=True)
    every_expert = torch.arange(count, dtype=chosen.dtype, device=chosen.device)
    ends = torch.searchsorted(chosen, every_expert, right=True, out_int32=True)
    has_norm = has_expert_norm(experts)
    if experts.has_bias or has_norm:
        # An index past the last expert stands for none, and has a routing weight of zero.
        chosen = chosen.clamp(max=count - 1)
    groups = Groups(ends, chosen)
    rows = project(experts, first_stack(experts), hidden_states[order // top_k], groups)
    rows = project(
        experts, "down_proj", apply_gate(experts, rows) if experts.has_gate else experts.act_fn(rows), groups
    )
    if has_norm:
        rows = apply_expert_norm(experts, rows, chosen)
    # Unlike index_add_, putting the rows back and then summing gives the same bits on every run.
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, rows.shape[1])
    return (rows * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def first_stack(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def project_packed(experts: Any, name: str, rows: torch.Tensor, groups: Groups) -> torch.Tensor:
    weight = getattr(experts, name)
    rows = grouped_mm(rows.to(weight.dtype), weight if experts.is_transposed else weight.mT, groups.ends)
    return rows + getattr(experts, f"{name}_bias")[groups.chosen] if experts.has_bias else rows
