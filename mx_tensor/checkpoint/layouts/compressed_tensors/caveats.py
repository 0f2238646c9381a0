"""What compressed-tensors can say, but transformers 5.27 or vLLM 0.35 would refuse, change or get wrong."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from ....common.messages import listed, shown
from ....numerics.formats import Format, as_format
from ....numerics.tensor_scale import divisor
from ....tensor.core import MXTensor
from ....workflow.layers.holders import layers_of
from ....workflow.layers.siblings import joined_by_engines
from ..layout import Export, Tensors
from .schemes import EXPERT, NAME, Scheme

Schemes = dict[str, Scheme | None]
"""For every layer that has a matrix."""


def is_stack(name: str, t: torch.Tensor) -> bool:
    return name.rpartition(".")[0].endswith("experts") and t.ndim == 3


def schemes_of_experts(layers: Schemes) -> dict[str, set[Scheme | None]]:
    """For each module of experts that is stored as Linears."""
    found = defaultdict(set)
    for name, scheme in layers.items():
        if expert := EXPERT.fullmatch(name):
            found[expert["experts"]].add(scheme)
    return found


def caveats(export: Export, layers: Schemes, rotated: dict[str, int]) -> Iterator[str]:
    """`rotated` has the size of each layer's rotation, if it has one."""
    yield from _of_rotations(export, rotated)
    yield from _of_dense_experts(export)
    yield from _of_experts(schemes_of_experts(layers))
    yield from _of_joined(export.stored, layers, rotated)
    if any(s and s.weight.bits == 6 and s.activation not in (None, Format.mxfp8_e4m3) for s in layers.values()):
        yield "vLLM serves mxfp6 weights only with mxfp8 activations, or with none"
    if any(s and s.weight.has_tensor_scale and s.activation not in (None, s.weight) for s in layers.values()):
        yield "vLLM serves nvfp4 weights only with nvfp4 activations, or with none"
    specs = (t._spec for t in export.stored.values() if isinstance(t, MXTensor))
    if any(s.activation and s.activation_rounding != as_format(s.activation).best_rounding.value for s in specs):
        yield f"{NAME} does not record how activations are rounded, so each reader will use its default"


def _of_rotations(export: Export, rotated: dict[str, int]) -> Iterator[str]:
    if not rotated:
        return
    yield (
        "transformers' own loader ignores rotations, and WILL COMPUTE WRONG RESULTS from this checkpoint; in Python, "
        "use mx_tensor.from_pretrained"
    )
    if biased := [layer for layer in rotated if f"{layer}.bias" in export.stored]:
        yield f"vLLM cannot rotate the input of a layer with a bias; quantize {listed(biased)} without hadamard"
    if export.model.config.get_text_config() is not export.model.config:
        yield (
            "vLLM renames the layers of most models that have several parts, but not the targets of their rotations, "
            "and then COMPUTES WRONG RESULTS; compare its outputs with mx_tensor's, or leave hadamard out"
        )


def _of_dense_experts(export: Export) -> Iterator[str]:
    dense = {name: t for name, t in export.tensors.items() if not isinstance(t, MXTensor)}
    packed = (layer for layer in layers_of(export.model) if isinstance(layer.tensor, MXTensor))
    unpacked = {layer.module_name for layer in packed if layer.kind.has_own_form and layer.full_name in dense}
    is_unreadable = any(is_stack(name, t) for name, t in dense.items())
    if unpacked:
        fault = ", which transformers cannot read in this layout" if is_unreadable else ""
        yield (
            f"{NAME} has no packed form for the experts {listed(unpacked)}, so they are written dense{fault}; "
            "the layout mx_tensor holds them packed"
        )
    elif is_unreadable:
        yield "the experts stay dense, and transformers cannot read that in this layout"


def _of_joined(stored: Tensors, layers: Schemes, rotated: dict[str, int]) -> Iterator[str]:
    unlike, apart = [], []
    for names in joined_by_engines(name for name in stored if name.removesuffix(".weight") in layers):
        group = [name.removesuffix(".weight") for name in names]
        if len({(layers[layer], rotated.get(layer)) for layer in group}) > 1:
            unlike.append(group)
        elif len({_divisor_of(stored[name]) for name in names}) > 1:
            apart.append(group)
    if unlike:
        yield f"vLLM fuses {_first_of(unlike)}, and needs one config for them all"
    if apart:
        yield (
            f"vLLM WILL COMPUTE WRONG RESULTS from this checkpoint: it fuses {_first_of(apart)} under one tensor "
            "scale, and theirs differ. Quantize the original weights in one call, which gives them the same"
        )


def _divisor_of(t: torch.Tensor) -> float | None:
    scale = t._parts.tensor_scale if isinstance(t, MXTensor) else None
    return None if scale is None or scale.is_meta else divisor(scale[0]).item()


def _first_of(groups: list[list[str]]) -> str:
    first, *others = groups[0]
    more = f" (one of {len(groups)} such groups)" if groups[1:] else ""
    return f"{shown(first)} with {' and '.join(name.rpartition('.')[2] for name in others)}{more}"


def _of_experts(experts: dict[str, set[Scheme | None]]) -> Iterator[str]:
    if mixed := [name for name, schemes in experts.items() if len(schemes) > 1]:
        yield f"vLLM needs one config for all the projections of {listed(mixed)}"
    if fp6 := [name for name, schemes in experts.items() if any(s and s.weight.bits == 6 for s in schemes)]:
        yield f"vLLM has no mxfp6 experts, so it cannot serve {listed(fp6)}; give them another format"
    formats = {s.weight for schemes in experts.values() for s in schemes if s}
    for fmt, fault in ((Format.mxfp8_e4m3, "fails on"), (Format.nvfp4, "drops the tensor scales of")):
        if fmt in formats:
            yield f"transformers' own loader {fault} {fmt} experts; in Python, use mx_tensor.from_pretrained"
