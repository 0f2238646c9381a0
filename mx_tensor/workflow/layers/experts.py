"""The stacked experts of transformers' models, recognised without importing it."""

from torch import nn
from torch.nn.utils import parametrize

from ...torch_internals import parameters_of
from ...training.mixins import class_from
from ...training.mixture import first_stack

# What transformers' decorator `use_experts_implementation` gives every module of experts.
_MARKS = {"config", "has_gate", "has_bias", "is_transposed"}
# For classes without it, the axis along which each weight's matmul sums. Their own forward runs on packed weights.
_UNDECORATED = {
    "Llama4TextExperts": {"gate_up_proj": 1, "down_proj": 1},
    "JetMoeParallelExperts": {"weight": 2},
    "InklingSharedExperts": {"gate_proj": 2, "up_proj": 2, "down_proj": 2},
    # These three have the decorator by transformers 5.27.
    "AriaGroupedExpertsGemm": {"weight": 1},
    "LongcatFlashExperts": {"gate_up_proj": 2, "down_proj": 2},
    "Step3p7Experts": {"gate_up_proj": 2, "down_proj": 2},
}


def expert_weights(module: nn.Module) -> list[str]:
    """The attributes that hold a matrix for each expert, in the order of their matmuls. Empty without the decorator."""
    if not vars(module).keys() >= _MARKS:
        return []
    names = first_stack(module), "down_proj"
    return [name for name in names if name in parameters_of(module) or parametrize.is_parametrized(module, name)]


def undecorated_axes(module: nn.Module) -> dict[str, int]:
    """The block axis of each stack, by its attribute. Empty for other modules."""
    known = (cls.__name__ for cls in type(module).__mro__ if cls.__name__ in _UNDECORATED)
    # The Hub's own copy of a model may lay its stacks out otherwise.
    axes = next((_UNDECORATED[name] for name in known if class_from(module, "transformers", name)), {})
    # LongCat's are None if it has only experts that pass their input on.
    held = {name for name, p in parameters_of(module).items() if p is not None} if axes else set()
    return {name: axis for name, axis in axes.items() if name in held or parametrize.is_parametrized(module, name)}


def is_stacked(module: nn.Module) -> bool:
    return bool(expert_weights(module) or undecorated_axes(module)) or is_unknown_experts(module)


def is_unknown_experts(module: nn.Module) -> bool:
    """Stacks of any other class. Nothing says along which axis their matmuls sum."""
    has_stack = any(p.ndim == 3 for p in module.parameters(recurse=False))
    return has_stack and "Experts" in type(module).__name__ and not (expert_weights(module) or undecorated_axes(module))
