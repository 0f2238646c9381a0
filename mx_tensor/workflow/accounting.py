"""Where the bytes of a whole model are, once some of its weights are packed."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import nn

from ..tensor.core import MXTensor
from ..torch_internals import local_part, parameters_of
from .layers.experts import is_unknown_experts
from .layers.holders import Holder, holders_by_tensor, layers_of, overlaps
from .report import DenseReport, LayerReport, QuantizeReport
from .selection import Candidate
from .weights import stored_bytes

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def report_on(model: nn.Module, candidates: list[Candidate], reports: Mapping[str, LayerReport]) -> QuantizeReport:
    """Before any weight is replaced. `reports` are by the layers' full names."""
    own: dict[tuple[nn.Module, str], LayerReport] = {}
    for candidate in candidates:
        first = candidate.layers[0]
        places = [(holder.module, holder.attribute) for holder in candidate.holders]
        if not places and (source := first.parametrization) is not None:
            places = [(source, name) for name, _ in source.named_parameters(recurse=False)]
        own |= dict.fromkeys(places, reports[first.full_name])
    groups = holders_by_tensor(model)
    # Other tensors may lie in the gaps of one that has any.
    views = {key for key, _, is_within in overlaps(groups, lambda t, span: stored_bytes(t) >= span) if is_within}
    before = packed = 0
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


def _why_dense(holders: list[Holder], layer: LayerReport | None) -> tuple[str, str]:
    if layer is not None:
        return ("prepared layers", "they train") if layer.prepared_for else ("skipped layers", "see the table")
    holder = next((each for each in holders if each.attribute in parameters_of(each.module)), None)
    if holder is None:
        return "buffers", "not parameters"
    if holder.tensor.ndim < 2:
        return "biases, norms and other vectors", "not matrices"
    if isinstance(holder.module, _CONVOLUTIONS):
        return "convolutions", "no MX matmul for them"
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
