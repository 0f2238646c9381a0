"""The stacked experts of transformers' models, and their routers, recognised without importing it."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from .adapters import without_adapters

# What transformers' decorator `use_experts_implementation` gives every module of experts.
_MARKS = {"config", "has_gate", "has_bias", "is_transposed"}


def expert_weights(module: nn.Module) -> list[str]:
    """The attributes that hold a matrix for each expert, in the order of their products. Empty for other modules."""
    if not vars(module).keys() >= _MARKS:
        return []
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return [name for name in names if name in module._parameters or parametrize.is_parametrized(module, name)]


def router_modules(model: nn.Module) -> set[nn.Module]:
    """With all that they contain. A small error in one sends a token to other experts, and they are tiny."""
    routers: set[nn.Module] = set()
    for block in model.modules():
        children = {name: without_adapters(child) for name, child in block.named_children()}
        for experts in filter(expert_weights, children.values()):
            for name, child in children.items():
                if _is_router(name, child, experts):
                    routers.update(child.modules())
    return routers


def _is_router(name: str, sibling: nn.Module, experts: Any) -> bool:
    # One with a single output weighs a shared expert.
    gives_scores = isinstance(sibling, nn.Linear) and sibling.out_features in (1, getattr(experts, "num_experts", 1))
    return gives_scores or name == "gate" or "router" in name
