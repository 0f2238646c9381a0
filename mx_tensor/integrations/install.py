"""Sets each integration up as soon as its library is imported, before or after this one. It imports none of them."""

import importlib
import logging
from types import ModuleType

import wrapt

_INTEGRATIONS = {
    "transformers.modeling_utils": "transformers.quantizer",
    "transformers.trainer": "transformers.trainer:set_up",
    "safetensors.torch": "safetensors:set_up_safetensors",
    "accelerate": "safetensors:set_up_accelerate",
    "diffusers.models.modeling_utils": "methods:set_up_diffusers",
    "peft": "peft:set_up",
}
"""For a module of another library, the module of ours that sets itself up on import, or else `module:function`."""


def install() -> None:
    for name in _INTEGRATIONS:
        wrapt.register_post_import_hook(_set_up, name)


def _set_up(library: ModuleType) -> None:
    name, _, function = _INTEGRATIONS[library.__name__].partition(":")
    try:
        module = importlib.import_module(f"{__package__}.{name}")
        if function:
            getattr(module, function)()
    except Exception as error:
        # This runs inside that library's import, which must go on. A warning could be turned into an error.
        logging.getLogger("mx_tensor").warning(
            "mx_tensor could not set up its support for %s, so do not use it with packed weights (%s: %s)",
            *(library.__name__, type(error).__name__, error),
        )
