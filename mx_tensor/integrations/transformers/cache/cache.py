"""`MXCache`: which models and formats it takes."""

from typing import Any

import torch
import transformers

from ....numerics.formats import Format, FormatLike, as_format
from .. import internals
from . import attention
from .layer import PackedLayer


class MXCache(transformers.Cache):
    """A transformers cache that holds keys and values in MX formats, for `generate` or a forward pass.

    `format` is that of both, and "mxfp8" if left out. `keys` and `values` each take its place for one of them. Every
    token is cast once, in blocks of 32 of a head's channels. `cache.layers[i].keys` and `.values` are MXTensors.
    """

    def __init__(
        self,
        config: transformers.PreTrainedConfig,
        format: FormatLike = "mxfp8",
        *,
        keys: FormatLike | None = None,
        values: FormatLike | None = None,
    ) -> None:
        if not isinstance(config, transformers.PreTrainedConfig):
            raise TypeError(f"MXCache takes a model's config first, not a {type(config).__name__}; pass model.config")
        both = as_format(format)
        self.formats = _checked(both if keys is None else keys), _checked(both if values is None else values)
        super().__init__(layers=[PackedLayer(self.formats, window) for window in _windows_of(config)])
        attention.set_up()

    @property
    def nbytes(self) -> int:
        """The memory that it holds, with its room for more tokens."""
        return sum(part.nbytes for layer in self.layers for store in layer.stores for part in store)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if layer_idx >= len(self.layers):
            raise ValueError(
                f"this MXCache has {len(self.layers)} layers, and the model has more; make one from that model's config"
            )
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        """If any layer refuses, none is cropped."""
        for layer in self.layers:
            layer.count_to_crop(tokens_to_remove)
        super().crop(tokens_to_remove)

    def __repr__(self) -> str:
        keys, values = self.formats
        return f"MXCache(keys={keys}, values={values}, layers={len(self.layers)}, tokens={self.get_seq_length()})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another process may not have made one yet."""
        self.__dict__ = state
        attention.set_up()


def _checked(name: FormatLike) -> Format:
    if (fmt := as_format(name)).has_tensor_scale:
        raise ValueError(f"an MXCache cannot hold {fmt}, whose tensor scale would depend on later tokens; use mxfp4")
    return fmt


def _windows_of(config: Any) -> list[int | None]:
    """For each layer that transformers' default cache would have."""
    text = config.get_text_config(decoder=True)

    def refusal(what: str) -> ValueError:
        return ValueError(f"an MXCache cannot hold {what} of {config.model_type}; use the model's default cache")

    if config.is_encoder_decoder:
        raise refusal("the cross-attention cache")
    # A config refuses to give a field that differs between its layers.
    per_layer = text.per_layer_config if text.is_heterogeneous else [text]
    if any(getattr(each, "kv_lora_rank", None) for each in per_layer):
        raise refusal("the latent cache")
    if not hasattr(per_layer[0], "num_attention_heads") or "recurrent" in (
        getattr(text, "layers_block_type", None) or ()
    ):
        raise refusal("the recurrent state")
    if getattr(text, "num_kv_shared_layers", None) or "reuse" in (getattr(text, "kv_sharing_modes", None) or ()):
        raise refusal("the keys and values that are shared between layers")
    try:
        layers = transformers.DynamicCache(config=config).layers
    except KeyError as error:
        raise refusal(f"the {error.args[0]} layers") from None
    for index, layer in enumerate(layers):
        if type(layer) not in (internals.DynamicLayer, internals.DynamicSlidingWindowLayer):
            kind = f"the {text.layer_types[index]} layers"
            is_recurrent = isinstance(layer, internals.LinearAttentionCacheLayerMixin)
            raise refusal(f"the recurrent state in {kind}" if is_recurrent else kind)
    return [getattr(layer, "sliding_window", None) for layer in layers]
