"""The routers of mixtures of experts, in any library's models or one's own."""

import re

from torch import nn

from .adapters import without_adapters
from .experts import is_stacked

_ROUTER = re.compile(r"rout(er|ing)")
_GATE = re.compile(r"(^|_)(gate|gating|gater|wg|switch|selector|noise)(_|\d|$)")
_ROUTER_CLASS = re.compile(r"(Router|Gate|Gating|GatingNetwork)$")
_COUNTS = ("num_experts", "n_experts", "num_local_experts", "n_routed_experts")


def router_modules(model: nn.Module) -> set[nn.Module]:
    """With all that they contain. A small error in one sends a token to other experts, and they are tiny."""
    return {part for block in model.modules() for router in _routers_in(block) for part in router.modules()}


def _routers_in(block: nn.Module) -> list[nn.Module]:
    children = {name.lower(): without_adapters(child) for name, child in block.named_children()}
    experts = [child for name, child in children.items() if _is_experts(name, child)]
    # A gated MLP's gate is known by the layer after it, which leads back to the width of the input.
    linears = [child for child in children.values() if isinstance(child, nn.Linear)]
    shapes = {(child.in_features, child.out_features) for child in linears}
    in_mlp = {child for child in linears if (child.out_features, child.in_features) in shapes}
    others = {n: c for n, c in children.items() if not _is_experts(n, c) and (_ROUTER.search(n) or c not in in_mlp)}
    declared = {count for name in _COUNTS if isinstance(count := vars(block).get(name), int) and count > 1}
    lengths = {len(child) for child in children.values() if isinstance(child, nn.ModuleList | nn.ModuleDict)}
    counts = (declared | lengths | {len(experts)} | _stack_sizes([block, *experts])) - {0, 1}
    has_experts = bool(experts or declared)
    routers = [child for name, child in others.items() if _is_named_router(name, child, counts, has_experts)]
    # Under any name, a layer with an output for each expert; and beside stacks, one that weighs a shared expert.
    widths = (counts if has_experts and not routers else set()) | ({1} if any(map(is_stacked, experts)) else set())
    return routers + [each for each in others.values() if isinstance(each, nn.Linear) and each.out_features in widths]


def _is_named_router(name: str, module: nn.Module, counts: set[int], has_experts: bool) -> bool:
    is_router, is_gate = bool(_ROUTER.search(name)), bool(_GATE.search(name))
    if (is_router or is_gate) and _scores(module) in counts:
        return True
    if isinstance(module, nn.Linear):
        # A rank may hold only some of the experts that its gate scores.
        return is_router or (has_experts and is_gate and module.out_features < module.in_features)
    return has_experts and (is_router or name == "gate" or bool(_ROUTER_CLASS.search(type(module).__name__)))


def _is_experts(name: str, module: nn.Module) -> bool:
    if is_stacked(module):
        return True
    if "shared" in name or _ROUTER.search(name) or _GATE.search(name):
        return False
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList)
    is_named = re.search("expert" if is_list else r"experts$|expert_?\d+$", name)
    return bool(is_named) or type(module).__name__.endswith("Experts")


def _stack_sizes(modules: list[nn.Module]) -> set[int]:
    parameters = (p for module in modules for p in module.parameters(recurse=False))
    return {p.shape[0] for p in parameters if not nn.parameter.is_lazy(p) and p.ndim == 3}


def _scores(gate: nn.Module) -> int | None:
    """The outputs of its last linear layer."""
    return next((part.out_features for part in reversed([*gate.modules()]) if isinstance(part, nn.Linear)), None)
