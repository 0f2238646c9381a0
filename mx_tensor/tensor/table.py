"""The tables through which MXTensor finds its handlers, so that the class need not import them."""

from collections.abc import Callable
from typing import Any, TypeVar

Handler = TypeVar("Handler", bound=Callable[..., Any])

ANY_OTHER_OP = object()

ATEN_HANDLERS: dict[Any, Callable[..., Any]] = {}
"""aten overload -> handler(op, *args, **kwargs). NotImplemented from a handler passes the call to ANY_OTHER_OP's."""

SHORTCUTS: dict[Any, Callable[..., Any]] = {}
"""torch function -> handler(*args, **kwargs), tried in eager mode. NotImplemented passes the call to torch."""

GRAPH_REWRITES: list[Callable[[Any], None]] = []
"""Each edits a graph that Dynamo has finished, to do there what a shortcut does in eager mode."""


def implements(*ops: Any, table: dict[Any, Callable[..., Any]] = ATEN_HANDLERS) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(ops, handler))
        return handler

    return register
