"""What a module of experts becomes for training. As with a layer, only its class changes."""

from typing import Any

import torch

from ..tensor.core import MXTensor
from .grouped_matmuls import QAT, AddBias, Train
from .layer import ProjectionsInTraining
from .mixture import Groups, mix, project_packed
from .operands import computing_dtype, in_common_dtype
from .qat import QATRecipe
from .recipe import MATMULS, Cast, Recipe

_UNUSED = Cast("mxfp8_e4m3", "rceil")
_HIGH_PRECISION = Recipe(_UNUSED, _UNUSED, _UNUSED, MATMULS, 32)
"""For a stack that was left out."""


class ExpertsForward(ProjectionsInTraining):
    """It takes the place of whichever implementation the model's config names, since none of those would cast."""

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        return mix(self, hidden_states, top_k_index, top_k_weights, _project)


def _project(experts: Any, name: str, rows: torch.Tensor, groups: Groups) -> torch.Tensor:
    stack, is_transposed = getattr(experts, name), experts.is_transposed
    if hasattr(stack, "device_mesh"):
        raise RuntimeError(
            f"the experts' {name} is a DTensor, and in MX training they take only whole stacks; after fully_shard "
            "call the module that was sharded, and with expert or tensor parallelism leave them out with filter_fn"
        )
    if isinstance(stack, MXTensor):
        return project_packed(experts, name, rows, groups)
    recipe, dtype = experts.mx_projection_recipes.get(name, _HIGH_PRECISION), computing_dtype(rows.device, stack.dtype)
    # transformers converts the rows too, since a norm may have left them in float32.
    rows, _ = in_common_dtype(rows.to(dtype), stack.mT if is_transposed else stack, None, dtype)
    matmuls = QAT if isinstance(recipe, QATRecipe) else Train
    rows = matmuls.apply(rows, stack, groups.ends, is_transposed, recipe, torch.is_grad_enabled())
    if not experts.has_bias:
        return rows
    return AddBias.apply(rows, getattr(experts, f"{name}_bias").to(dtype), *groups)
