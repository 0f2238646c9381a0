"""Sets each integration up as soon as its library is imported, before or after this one. It imports none of them."""

import functools
import logging
import pkgutil
from types import ModuleType

import wrapt

from ..torch_internals import DYNAMO_GRAPHS, DYNAMO_TENSORS, SHARDING_METHODS

INTEGRATIONS = {
    DYNAMO_GRAPHS: "tensor.unwrapping:set_up",
    DYNAMO_TENSORS: "tensor.tracing:trace_parts",
    **dict.fromkeys(SHARDING_METHODS, "tensor.ops.sharding:mark_methods"),
    "accelerate": "integrations.safetensors:set_up_accelerate",
    "diffusers.hooks.group_offloading": "integrations.diffusers.hooks:set_up_group_offloading",
    "diffusers.hooks.layerwise_casting": "integrations.diffusers.hooks:set_up_layerwise_casting",
    "diffusers.models.attention": "integrations.diffusers.fusing:set_up_mixin",
    "diffusers.models.attention_processor": "integrations.diffusers.fusing:set_up_attention",
    "diffusers.models.model_loading_utils": "integrations.diffusers.models:set_up_reading",
    "diffusers.models.modeling_utils": "integrations.diffusers.models:set_up",
    "diffusers.quantizers.auto": "integrations.diffusers.models:register",
    "peft": "integrations.peft:set_up",
    "safetensors.torch": "integrations.safetensors:set_up",
    "torch.distributed.checkpoint.default_planner": "integrations.distributed_checkpoint:set_up",
    "transformers.modeling_utils": "integrations.transformers.registration:set_up",
    "transformers.quantizers.auto": "integrations.lazy:offer_config",
    "transformers.trainer": "integrations.transformers.trainer:set_up",
}
"""For a module of another library, the function of ours that is called with it, once."""


@functools.cache
def install() -> None:
    """A second call does nothing."""
    for name in INTEGRATIONS:
        wrapt.register_post_import_hook(_set_up, name)


def _set_up(library: ModuleType) -> None:
    try:
        pkgutil.resolve_name(f"mx_tensor.{INTEGRATIONS[library.__name__]}")(library)
    except Exception as error:
        # This runs inside that library's import, which must go on. A warning could be turned into an error.
        logging.getLogger("mx_tensor").warning(
            "mx_tensor could not set up its support for %s, so do not use it with packed weights (%s: %s)",
            *(library.__name__, type(error).__name__, error),
        )
