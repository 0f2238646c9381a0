"""The stacked experts of transformers' models, recognised without importing it."""

from torch import nn
from torch.nn.utils import parametrize

from ...torch_internals import parameters_of

# What transformers' decorator `use_experts_implementation` gives every module of experts.
_MARKS = {"config", "has_gate", "has_bias", "is_transposed"}


def expert_weights(module: nn.Module) -> list[str]:
    """The attributes that hold a matrix for each expert, in the order of their matmuls. Empty for other modules."""
    if not vars(module).keys() >= _MARKS:
        return []
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return [name for name in names if name in parameters_of(module) or parametrize.is_parametrized(module, name)]


def is_unknown_experts(module: nn.Module) -> bool:
    """Stacks without the decorator, as in Llama 4. Nothing says along which axis their matmuls sum."""
    has_stack = any(p.ndim == 3 for p in module.parameters(recurse=False))
    return has_stack and "Experts" in type(module).__name__ and not expert_weights(module)
