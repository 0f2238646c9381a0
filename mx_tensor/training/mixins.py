"""Changing what a module does by its class alone, so that it keeps its parameters, its hooks and what it is."""

import functools
from types import MethodType
from typing import Any

from torch import nn

# accelerate keeps a module's bound forward under these names.
_BOUND_FORWARDS = ("forward", "_old_forward")


class Mixin(nn.Module):
    """Goes in front of a module's own class."""

    _prefix = ""
    """Added to the name of that class."""
    _made_from: tuple[type["Mixin"], type]

    def __reduce_ex__(self, protocol: Any) -> Any:
        # pickle could not find a class that was made at run time.
        return _empty, self._made_from, *super().__reduce_ex__(2)[2:]


@functools.cache
def with_mixin(mixin: Any, plain: type) -> Any:
    members = {"_made_from": (mixin, plain), "__module__": mixin.__module__}
    return type(mixin._prefix + plain.__name__, (mixin, plain), members)


def _empty(mixin: Any, plain: type) -> Any:
    """Pickled models name this function, so it cannot move."""
    return object.__new__(with_mixin(mixin, plain))


def plain_class(cls: type) -> Any:
    if "_made_from" in vars(cls):
        return vars(cls)["_made_from"][1]
    if not issubclass(cls, Mixin):
        return cls
    # FSDP, or a parametrization, has since put a class of its own in front.
    bases = tuple(map(plain_class, cls.__bases__))
    return type(cls.__name__.replace(cls._prefix, "", 1), bases, dict(vars(cls)))


def add_mixin(module: nn.Module, mixin: Any) -> None:
    if not isinstance(module, mixin):
        _set_class(module, with_mixin(mixin, plain_class(type(module))))


def remove_mixin(module: nn.Module) -> None:
    _set_class(module, plain_class(type(module)))


def _set_class(module: nn.Module, cls: Any) -> None:
    for name in _BOUND_FORWARDS:
        if _is_own_forward(module, name):
            vars(module)[name] = MethodType(cls.forward, module)
    module.__class__ = cls


def _is_own_forward(module: nn.Module, name: str) -> bool:
    return getattr(vars(module).get(name), "__func__", None) is type(module).forward


def calls_forward_of_class(module: nn.Module) -> bool:
    return "forward" not in vars(module) or any(_is_own_forward(module, name) for name in _BOUND_FORWARDS)


def class_from(instance: object, package: str, name: str | None = None) -> Any:
    """Its class or base from a package that need not be imported, or None."""
    theirs = (cls for cls in type(instance).__mro__ if cls.__module__.startswith(f"{package}."))
    return next((cls for cls in theirs if name in (None, cls.__name__)), None)
