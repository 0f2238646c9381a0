"""What happens when an operation has to dequantize a whole MXTensor."""

import logging
from typing import Any, Literal, get_args

import torch

from ..torch_internals import function_being_traced

Action = Literal["allow", "log", "raise"]

_logger = logging.getLogger("mx_tensor")


class on_fallback:
    """Sets what an operation does when it has no packed form, and so dequantizes an MXTensor.

    "allow" is the default, "log" writes a warning to the logger "mx_tensor", and "raise" refuses. Call it to set the
    action for the whole process, or use it in a `with` block. An explicit `t.dequantize()` is always allowed.
    """

    # Not local to a thread, because backward passes run on other threads.
    _action: Action = "allow"

    def __init__(self, action: Action) -> None:
        if action not in get_args(Action):
            raise ValueError(f'on_fallback takes "allow", "log" or "raise", not {action!r}')
        self._before, on_fallback._action = on_fallback._action, action

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        on_fallback._action = self._before


def fallbacks_are_silent() -> bool:
    return on_fallback._action == "allow"


def report_fallback(op: Any, t: torch.Tensor) -> None:
    # Attention may yet be rewritten to stay packed. If it is not, it comes here again when the graph is compiled.
    if fallbacks_are_silent() or function_being_traced() is torch.nn.functional.scaled_dot_product_attention:
        return
    event = f"{op} has no packed form for {t!r}"
    if on_fallback._action == "raise":
        raise RuntimeError(f'{event}; pass t.dequantize() to it, or use on_fallback("allow")')
    _logger.warning("%s, so it dequantizes the whole tensor", event)
