"""nn.MultiheadAttention in training. It multiplies by its weights inside one function of torch's, not in layers."""

from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

from ..torch_internals import ATTENTION_PROJECTIONS, has_joined_projections
from .layer import AnyRecipe, ProjectionsInTraining, TrainingLayer, multiply, tensor_scale_for


class _Projection:
    """Stands in for a weight, and carries its recipe. It is no tensor, so any use that is not foreseen raises."""

    def __init__(self, weight: torch.Tensor, recipe: AnyRecipe | None, tensor_scale: Any = None) -> None:
        self.weight, self.recipe, self.shape = weight, recipe, weight.shape
        self.tensor_scale = tensor_scale_for(recipe, weight) if tensor_scale is None else tensor_scale

    def split(self, sizes: Any) -> list["_Projection"]:
        return [_Projection(part, self.recipe, self.tensor_scale) for part in self.weight.split(sizes)]

    def chunk(self, count: int) -> list["_Projection"]:
        return [_Projection(part, self.recipe, self.tensor_scale) for part in self.weight.chunk(count)]


def _project(x: torch.Tensor, projection: _Projection, bias: torch.Tensor | None = None) -> torch.Tensor:
    if projection.recipe is None:
        return F.linear(x, projection.weight, bias)
    if bias is None or x.ndim == 2 or x.is_contiguous():
        return multiply(x, projection.weight, bias, projection.recipe, projection.tensor_scale)
    # Here torch rounds the matmul before it adds the bias, with packed weights too, and QAT must give their bits.
    out = multiply(x, projection.weight, None, projection.recipe, projection.tensor_scale)
    return out + bias.to(out.dtype)


def _never(operands: Any) -> bool:
    return False


def _attention_with_our_projections() -> Any:
    """torch's own code, run with another `linear`, so that masks, options and errors stay exactly torch's."""
    # With the module's __name__, torch.compile would look names up in the module itself.
    scope = {name: value for name, value in vars(F).items() if name != "__name__"}
    scope |= {"linear": _project, "has_torch_function": _never}
    for name in (*ATTENTION_PROJECTIONS, "multi_head_attention_forward"):
        scope[name] = FunctionType(scope[name].__code__, scope, name, scope[name].__defaults__)
    return scope["multi_head_attention_forward"]


_attend = _attention_with_our_projections()


class AttentionForward(ProjectionsInTraining):
    """`out_proj` has a recipe of its own."""

    def forward(
        self: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_padding_mask: torch.Tensor | None = None,
        need_weights: bool = True,
        attn_mask: torch.Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        q, k, v = query, key, value
        swaps = self.batch_first and query.ndim == 3
        if swaps:
            # Inputs that are one tensor must stay so, to share a matmul.
            q = query.transpose(0, 1)
            k = q if key is query else key.transpose(0, 1)
            v = k if value is key else value.transpose(0, 1)
        names = (
            ["in_proj_weight"] if has_joined_projections(self) else ["q_proj_weight", "k_proj_weight", "v_proj_weight"]
        )
        projections: dict[str, Any] = {"in_proj_weight": None}
        for name in names:
            projections[name] = _Projection(getattr(self, name), self.mx_projection_recipes.get(name))
        out_recipe = self.out_proj._recipe_in_use() if isinstance(self.out_proj, TrainingLayer) else None
        out, weights = _attend(
            q,
            k,
            v,
            self.embed_dim,
            self.num_heads,
            in_proj_bias=self.in_proj_bias,
            bias_k=self.bias_k,
            bias_v=self.bias_v,
            add_zero_attn=self.add_zero_attn,
            dropout_p=self.dropout,
            out_proj_weight=_Projection(self.out_proj.weight, out_recipe),
            out_proj_bias=self.out_proj.bias,
            training=self.training,
            key_padding_mask=key_padding_mask,
            need_weights=need_weights,
            attn_mask=attn_mask,
            use_separate_proj_weight=not has_joined_projections(self),
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
            **projections,
        )
        return out.transpose(0, 1) if swaps else out, weights
