"""The stacked experts of transformers' models, and their routers, recognised without importing it."""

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


def is_unknown_experts(module: nn.Module) -> bool:
    """Stacks without the decorator, as in Llama 4. Nothing says along which axis their products sum."""
    has_stack = any(p.ndim == 3 for p in module.parameters(recurse=False))
    return has_stack and "Experts" in type(module).__name__ and not expert_weights(module)


def router_modules(model: nn.Module) -> set[nn.Module]:
    """With all that they contain. A small error in one sends a token to other experts, and they are tiny."""
    routers: set[nn.Module] = set()
    for block in model.modules():
        children = {name: without_adapters(child) for name, child in block.named_children()}
        if any(expert_weights(child) or is_unknown_experts(child) for child in children.values()):
            routers.update(
                part for name, child in children.items() if _is_router(name, child) for part in child.modules()
            )
    return routers


def _is_router(name: str, sibling: nn.Module) -> bool:
    # One with a single output weighs a shared expert.
    return name == "gate" or "router" in name or (isinstance(sibling, nn.Linear) and sibling.out_features == 1)
