"""Laying the weights of projections with one input end to end, so that one matmul computes them all.

Each weight gets a storage of its own that is a slice of the whole. Row views would share one, and libraries take
tensors that share a storage for tied, and save all of it with each.
"""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ....numerics.tensor_scale import common
from ....tensor.core import MXTensor
from .families import GATE_UP, QKV

# By where each starts. Its slices keep it alive.
_WHOLES: weakref.WeakValueDictionary[tuple[torch.device, int], torch.UntypedStorage] = weakref.WeakValueDictionary()


def siblings_in(decoder: Any) -> Iterator[list[nn.Module]]:
    for layer in decoder.layers:
        for parent, names in ((layer.self_attn, QKV), (layer.mlp, GATE_UP)):
            if hasattr(parent, names[0]):
                yield [getattr(parent, name) for name in names]


def join_(layers: Sequence[Any]) -> bool:
    """Gives whether they are joined now. The parameters stay the same objects, with the same values."""
    if not (columns := _columns(layers)):
        return False
    apart = [pieces for pieces in columns if _whole(pieces) is None]
    if not all(map(_can_move, apart)) or not _round_inputs_alike([layer.weight for layer in layers]):
        return False
    for pieces in apart:
        with torch.inference_mode(pieces[0].is_inference()), torch.no_grad():
            whole = torch.cat(list(pieces)).untyped_storage()
            _WHOLES[whole.device, whole.data_ptr()] = whole
            for piece, end in zip(pieces, itertools.accumulate(piece.nbytes for piece in pieces), strict=True):
                piece.data = piece.new_empty(0).set_(whole[end - piece.nbytes : end]).view(piece.shape)
    return True


def project(x: torch.Tensor, layers: Sequence[Any]) -> torch.Tensor:
    """The outputs of the layers, side by side."""
    wholes: list[Any] = [_whole(pieces) for pieces in _columns(layers)]
    if not wholes or any(whole is None for whole in wholes):
        return torch.cat([layer(x) for layer in layers], -1)
    first, bias = layers[0].weight, None if layers[0].bias is None else wholes.pop()
    if isinstance(first, MXTensor):
        return F.linear(x, MXTensor(wholes, first._spec, first.dtype, (len(wholes[0]), first.shape[1])), bias)
    return F.linear(x, wholes[0], bias)


def _columns(layers: Sequence[Any]) -> list[tuple[torch.Tensor, ...]]:
    """Each plain tensor of the first layer, with its counterparts. Empty if one matmul cannot stand for the layers."""
    if any(type(layer) is not nn.Linear for layer in layers):
        return []
    kinds = {(getattr(layer.weight, "_spec", None), layer.weight.dtype, layer.bias is None) for layer in layers}
    spec = next(iter(kinds))[0]
    if len(kinds) > 1 or (spec is not None and (spec.axis, spec.window) != (1, None)):
        return []
    weights = [layer.weight._parts if spec else (layer.weight,) for layer in layers]
    if len(set(map(len, weights))) > 1:
        return []
    biases = [] if layers[0].bias is None else [tuple(layer.bias for layer in layers)]
    return [*zip(*weights, strict=True), *biases]


def _round_inputs_alike(weights: Sequence[Any]) -> bool:
    scales: list[Any] = [getattr(weight, "_activation_scale", None) for weight in weights]
    return scales[0] is None or common(torch.cat(scales), 0) is not None


def _can_move(pieces: Sequence[torch.Tensor]) -> bool:
    """A view would part from its base. And each piece must stay aligned, for when its layer is called alone."""
    are_whole = all(piece.is_contiguous() and piece.nbytes == piece.untyped_storage().nbytes() for piece in pieces)
    are_distinct = len({piece.data_ptr() for piece in pieces}) == len(pieces)
    return are_whole and are_distinct and all(piece.nbytes % 16 == 0 for piece in pieces[:-1])


def _whole(pieces: Sequence[torch.Tensor]) -> torch.Tensor | None:
    first = pieces[0]
    whole = _WHOLES.get((first.device, first.data_ptr()))
    *starts, end = itertools.accumulate((piece.nbytes for piece in pieces), initial=first.data_ptr())
    if whole is None or end - starts[0] != whole.nbytes():
        return None
    if any(piece.data_ptr() != start or not piece.is_contiguous() for piece, start in zip(pieces, starts, strict=True)):
        return None
    return first.new_empty(0).set_(whole).view(-1, *first.shape[1:])
