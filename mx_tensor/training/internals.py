"""The private names of transformers' modules of experts, used without importing it."""

from typing import Any


def apply_gate(experts: Any, rows: Any) -> Any:
    return experts._apply_gate(rows)


def has_expert_norm(experts: Any) -> bool:
    return getattr(experts, "has_post_expert_norm", False)


def apply_expert_norm(experts: Any, rows: Any, chosen: Any) -> Any:
    return experts._apply_post_expert_norm(rows, chosen)


def is_decorators_forward(forward: Any) -> bool:
    """Whether it only calls the implementation that the config names. `__module__` is copied from what it wraps."""
    return getattr(forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe"
