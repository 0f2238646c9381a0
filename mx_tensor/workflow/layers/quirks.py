"""The layers whose weights a model's forward pass writes to, or reads without calling the layer.

Parents go by patterns for the names of their classes, which also cover the Hub's own copies of a model.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from .adapters import without_adapters


class _Quirk(NamedTuple):
    parent: str
    layers: tuple[str, ...]
    applies: Callable[[Any], bool] = lambda parent: True
    reason: str = "the model reads its weight without calling it, so nothing would be cast"


def _setting(parent: nn.Module, name: str) -> Any:
    return getattr(parent, name, None) or getattr(getattr(parent, "config", None), name, None) or 0


def _clips(parent: nn.Module) -> bool:
    return _setting(parent, "altup_coef_clip") > 0


_RESCALED = (
    lambda parent: _setting(parent, "rescale_every") > 0,
    "the model rescales its weight in place; set rescale_every=0 in its config to convert it",
)
_WRITTEN = (
    _Quirk(r"Rwkv\d*SelfAttention", ("output",), *_RESCALED),
    _Quirk(r"Rwkv\d*FeedForward", ("value",), *_RESCALED),
    _Quirk("Gemma3nTextAltUp", ("prediction_coefs",), _clips, "the model clips its weight in place"),
)
_READ = (
    _Quirk(r"(Falcon|Jamba)?MambaMixer", ("dt_proj",)),
    _Quirk(
        "Bloom(Attention|MLP)",
        ("dense", "dense_4h_to_h"),
        lambda parent: _setting(parent, "slow_but_exact") and _setting(parent, "pretraining_tp") > 1,
    ),
    _Quirk("MobileBertLMPredictionHead", ("dense", "decoder")),
    _Quirk("WavLMAttention", ("q_proj", "k_proj", "v_proj", "out_proj")),
    _Quirk("TDNNLayer", ("kernel",)),
    _Quirk("LayoutLMv[23]Encoder", ("rel_pos_bias", "rel_pos_x_bias", "rel_pos_y_bias")),
    _Quirk(r"\w*DetrMHAttentionMap", ("k_proj", "k_linear")),
    _Quirk("LongcatFlashTopkRouter", ("classifier",)),
    _Quirk("NeoMMEForMaskedLM", ("unembedding_projection",)),
    _Quirk("Gemma3nTextAltUp", ("correction_coefs",), _clips),
)

REWRITING_FLAGS = ("layers_are_rescaled",)
"""The attributes in which models note what they have done to their weights."""


def rewritten_layers(model: nn.Module) -> dict[nn.Module, str]:
    """A packed weight would refuse the write. Each comes with the reason to give."""
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    renormed: list[nn.Module] = [table for table in tables if table.max_norm is not None]
    return dict.fromkeys(renormed, "max_norm rewrites its weight on every call") | dict(_found(model, _WRITTEN))


def bypassed_layers(model: nn.Module) -> dict[nn.Module, str]:
    """Their weights can be packed, but training and QAT cast in the layer's forward. Each comes with the reason."""
    return dict(_found(model, _READ))


def _found(model: nn.Module, quirks: tuple[_Quirk, ...]) -> Iterator[tuple[nn.Module, str]]:
    @functools.cache
    def of_class(cls: type) -> list[_Quirk]:
        return [quirk for quirk in quirks if any(re.fullmatch(quirk.parent, base.__name__) for base in cls.__mro__)]

    for parent in model.modules():
        for quirk in of_class(type(parent)):  # type: ignore[arg-type]
            layers = (child for name, child in parent.named_children() if name in quirk.layers)
            yield from ((without_adapters(layer), quirk.reason) for layer in layers if quirk.applies(parent))
