"""Putting a model back as it was, wherever the study of it was cut short."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..torch_internals import buffers_of, parameters_of, remove_forward_hooks, version_of


class Snapshot:
    """Hooks and attributes that the model gives itself as it runs are its own affair, and stay."""

    def __init__(self, model: nn.Module, flags: tuple[str, ...]) -> None:
        """`flags` are the attributes to put back in any case."""
        self._flags = flags
        self._attributes = {module: dict(vars(module)) for module in model.modules()}
        self._places: list[tuple[nn.Module, Any, str, torch.Tensor | None]] = [
            (module, table, key, t)
            for module in self._attributes
            for table in (parameters_of(module), buffers_of(module))
            for key, t in table.items()
        ]
        self._modes = {module: module.training for module in self._attributes}
        self._copies: dict[int, tuple[torch.Tensor, int]] = {}

    def lend_copies(self, tensors: Iterable[torch.Tensor]) -> None:
        """Of what the model may write to as it runs."""
        for t in tensors:
            if id(t) not in self._copies and not nn.parameter.is_lazy(t):
                twin = t.detach().clone()
                twin = nn.Parameter(twin, requires_grad=False) if isinstance(t, nn.Parameter) else twin
                self._copies[id(t)] = twin, version_of(twin)
        for _, table, key, held in self._places:
            if id(held) in self._copies:
                table[key] = self._copies[id(held)][0]

    def restore(self) -> None:
        for module, table, key, t in self._places:
            if self._has_changed(table, key, t):
                # Attributes describe tensors, as a cached length does a table of positions.
                vars(module).update(self._attributes[module])
            table[key] = t
        for module, attributes in self._attributes.items():
            module.training = self._modes[module]
            vars(module).update({flag: attributes[flag] for flag in self._flags if flag in attributes})
            # A handle is lost if a signal lands just after its hook is registered.
            remove_forward_hooks(module, _is_our_hook)

    def _has_changed(self, table: Any, key: str, t: torch.Tensor | None) -> bool:
        # A scripted module's tables are not dicts.
        lent, version = self._copies.get(id(t), (t, None))
        now = table[key] if key in table else None  # noqa: SIM401
        return now is not lent or (lent is not None and version is not None and version_of(lent) != version)


def _is_our_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(f"{__package__}.")
