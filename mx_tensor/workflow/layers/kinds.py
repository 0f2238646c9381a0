"""The kinds of layer that can be quantized. Adding one takes a row of KINDS."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from ...calibration.hooks import Inputs, attention_inputs, first_input
from ...calibration.routes import llama4_inputs, routed_inputs
from ...torch_internals import has_joined_projections
from ...training.mixins import Mixin, class_from
from ...training.switching import attention_mixin, conv1d_mixin, experts_mixin, linear_mixin
from .experts import expert_weights, undecorated_axes

_EXPERTS_DO_NOT_TRAIN = (
    "without transformers' decorator, experts have no MX training or QAT, and train in high precision"
)


class Kind(NamedTuple):
    """Each function takes the module."""

    matches: Callable[[Any], object]
    weights: Callable[[Any], Sequence[str]] = lambda _: ["weight"]
    """The attributes that hold them."""
    axis: Callable[[Any], int | Mapping[str, int]] = lambda _: 1
    """The block axis: the one that its matmuls sum along, or that it looks up whole. Or one for each attribute."""
    ndim: int = 2
    """Of a weight. 3 is a stack of matrices, one for each expert."""
    bias: str = "bias"
    is_lookup: bool = False
    """If so it is an embedding: converted only when asked for, and with no matmul to train in MX."""
    mixin: Callable[[Any], type[Mixin]] | str = "this kind of layer has no MX training or QAT"
    """What replaces its forward for those, or why nothing does."""
    inputs: Inputs | None = None
    """Finds, in a call, what a weight is multiplied by. Without it the weights are never calibrated."""
    inlined: Callable[[Any], Sequence[nn.Module]] = lambda _: []
    """The layers within it whose weights it multiplies by without calling them."""
    cuts: Callable[[Any], Mapping[str, int]] = lambda _: {}
    """For a weight that its forward cuts along the block axis, the length of a piece, which must be whole blocks."""
    has_own_form: bool = False
    """If so they are experts that are never exported as a Linear for each."""


_UNDECORATED = Kind(
    undecorated_axes,
    weights=lambda module: list(undecorated_axes(module)),
    axis=undecorated_axes,
    ndim=3,
    mixin=_EXPERTS_DO_NOT_TRAIN,
    has_own_form=True,
)
KINDS = (
    Kind(lambda module: isinstance(module, nn.Linear), mixin=linear_mixin, inputs=first_input),
    # A lookup needs the weight's values kept, where calibration would keep its outputs.
    Kind(lambda module: isinstance(module, nn.Embedding), is_lookup=True, mixin=linear_mixin),
    Kind(lambda m: class_from(m, "transformers", "Conv1D"), axis=lambda _: 0, mixin=conv1d_mixin, inputs=first_input),
    Kind(
        lambda module: isinstance(module, nn.MultiheadAttention),
        weights=lambda module: [f"{p}_proj_weight" for p in (["in"] if has_joined_projections(module) else "qkv")],
        bias="in_proj_bias",
        mixin=attention_mixin,
        inputs=attention_inputs,
        inlined=lambda module: [module.out_proj],
    ),
    Kind(
        expert_weights,
        weights=expert_weights,
        axis=lambda module: 1 if module.is_transposed else 2,
        ndim=3,
        mixin=experts_mixin,
        inputs=routed_inputs,
    ),
    _UNDECORATED._replace(
        matches=lambda module: class_from(module, "transformers", "Llama4TextExperts") and undecorated_axes(module),
        inputs=llama4_inputs,
    ),
    _UNDECORATED,
    # DBRX's experts lie one above the other in a matrix.
    Kind(
        lambda module: class_from(module, "transformers", "DbrxExpertGLU"),
        weights=lambda _: ["w1", "v1", "w2"],
        axis=lambda _: {"w1": 1, "v1": 1, "w2": 0},
        mixin=_EXPERTS_DO_NOT_TRAIN,
        cuts=lambda module: {"w2": module.ffn_hidden_size},
        has_own_form=True,
    ),
)


def kind_of(module: nn.Module) -> Kind | None:
    """The first row that matches."""
    return next((kind for kind in KINDS if kind.matches(module)), None)
