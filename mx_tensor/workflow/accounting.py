"""Where the bytes of a whole model are, once some of its weights are packed."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import torch
from torch import nn

from ..tensor.core import MXTensor
from ..torch_internals import local_part, parameters_of
from .layers.experts import is_unknown_experts
from .layers.holders import Holder, holders_by_tensor, layers_of, memory_span
from .layers.selection import Candidate
from .report import DenseReport, LayerReport, QuantizeReport
from .weights import stored_bytes

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def report_on(model: nn.Module, candidates: list[Candidate], reports: Mapping[str, LayerReport]) -> QuantizeReport:
    """Before any weight is replaced. `reports` are by the layers' full names."""
    own: dict[tuple[nn.Module, str], LayerReport] = {}
    for candidate in candidates:
        first = candidate.layers[0]
        for holder in candidate.holders or _sources_of(first):
            own[holder.module, holder.attribute] = reports[first.full_name]
    groups = holders_by_tensor(model)
    views, before, packed = _views_of_others(groups), 0, 0
    dense: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for key, holders in groups.items():
        size = 0 if key in views else _bytes_of(holders[0].tensor)
        layer = next(filter(None, (own.get((holder.module, holder.attribute)) for holder in holders)), None)
        before += size
        if isinstance(local_part(holders[0].tensor), MXTensor):
            packed += size
        elif layer is not None and layer.format is not None and layer.prepared_for is None:
            packed += layer.bytes_after
        elif size:
            dense[_why_dense(holders, layer)][holders[0].full_name] = size
    rest = [DenseReport(kind=k, reason=r, names=tuple(s), bytes=sum(s.values())) for (k, r), s in dense.items()]
    return QuantizeReport(
        tuple(reports[layer.full_name] for layer in layers_of(model)),
        dense=tuple(sorted(rest, key=lambda part: -part.bytes)),
        model_bytes_before=before,
        model_bytes_after=packed + sum(part.bytes for part in rest),
    )


def _sources_of(layer: Holder) -> list[Holder]:
    """What a parametrized weight is computed from."""
    if not nn.utils.parametrize.is_parametrized(layer.module, layer.attribute):
        return []
    owner = layer.module.get_submodule(f"parametrizations.{layer.attribute}")
    return [Holder("", owner, name) for name, _ in owner.named_parameters(recurse=False)]


def _why_dense(holders: list[Holder], layer: LayerReport | None) -> tuple[str, str]:
    if layer is not None:
        return ("prepared layers", "they train") if layer.prepared_for else ("skipped layers", "see the table")
    holder = next((each for each in holders if each.attribute in parameters_of(each.module)), None)
    if holder is None:
        return "buffers", "not parameters"
    if holder.tensor.ndim < 2:
        return "biases, norms and other vectors", "not matrices"
    if isinstance(holder.module, _CONVOLUTIONS):
        return "convolutions", "no MX product for them"
    kind = f"{type(holder.module).__name__}.{'*' if holder.attribute.isdigit() else holder.attribute}"
    if is_unknown_experts(holder.module):
        return kind, "experts in an unknown layout"
    return kind, "not the weight of an nn.Linear"


def _bytes_of(t: torch.Tensor) -> int:
    """Those of all ranks, if it is sharded."""
    if nn.parameter.is_lazy(t):
        return 0
    if t.layout != torch.strided and not t.is_nested:
        entries = t.detach().to_sparse().coalesce()
        return entries.indices().nbytes + entries.values().nbytes
    local = local_part(t)
    if local is not t and isinstance(local, MXTensor) and local.numel():
        return stored_bytes(local) * t.numel() // local.numel()
    return stored_bytes(t)


def _views_of_others(groups: dict[Hashable, list[Holder]]) -> set[Hashable]:
    """The tensors that lie within another, as a transposed tie does."""
    spans = [(span, key) for key, holders in groups.items() if (span := memory_span(holders[0].tensor))]
    views, reach = set(), ("", 0)
    for (device, start, end), key in sorted(spans, key=lambda item: (*item[0][:2], -item[0][2])):
        t = groups[key][0].tensor
        if (device, end) <= reach:
            views.add(key)
        elif stored_bytes(t) >= end - start:  # Other tensors may lie in the gaps of one that has any.
            reach = device, end
    return views
