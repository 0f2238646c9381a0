"""Sets each integration up as soon as its library is imported, before or after this one. It imports none of them."""

import importlib
from types import ModuleType

import wrapt

_INTEGRATIONS = {
    "transformers.modeling_utils": "quantizer",
}
"""For a module of another library, the module of ours that sets itself up on import."""


def install() -> None:
    for name in _INTEGRATIONS:
        wrapt.register_post_import_hook(_set_up, name)


def _set_up(library: ModuleType) -> None:
    importlib.import_module(f"{__package__}.{_INTEGRATIONS[library.__name__]}")
