"""quantize_: converts a model's weights in place."""

import dataclasses
import math
from typing import Any

import torch
from torch import nn

from ..backends.hardware import hardware_of
from ..backends.obstacles import Product
from ..backends.plain import row_tiles
from ..backends.routing import choose_route
from ..numerics.formats import FormatLike, as_format
from ..numerics.rounding import Rounding, as_rounding
from ..tensor.convert import to_mx
from ..tensor.core import MXTensor
from .config import MXInferenceConfig
from .report import LayerReport, QuantizeReport
from .selection import Candidate, FilterFn, select


def quantize_(model: nn.Module, config: MXInferenceConfig, filter_fn: FilterFn | None = None) -> QuantizeReport:
    """Replaces the weights of `model`'s linear layers with frozen MXTensors, and reports on each layer.

    By default that is every linear layer but an output head and weights tied to an embedding.
    `filter_fn(module, name)` replaces that choice, among linear layers and embeddings. Shared weights stay shared.

    Every check runs before the first change, so bad input leaves the model as it was. Layers are then converted one
    at a time, and each dense weight is released before the next is read.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_ takes an nn.Module, not {type(model).__name__}; for a tensor, use to_mx")
    if not isinstance(config, MXInferenceConfig):
        raise TypeError(f'config must be a config such as MXInferenceConfig(weight="mxfp4"), not {config!r}')
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be a function of (module, name), not {filter_fn!r}")

    candidates = select(model, filter_fn)
    for candidate in candidates:
        if candidate.skipped is None:
            _check_backend_serves(candidate, config)
    reports = {}
    # Weights made in inference mode could not be used outside it.
    with torch.inference_mode(False), torch.no_grad():
        for candidate in candidates:
            first = reports[candidate.layers[0][0]] = _convert(candidate, config)
            for name, _ in candidate.layers[1:]:
                reports[name] = dataclasses.replace(
                    first, name=name, bytes_before=0, bytes_after=0, shares_weight_with=first.name
                )
    _turn_off_fused_encoders(model)
    return QuantizeReport(tuple(reports[name] for name, _ in model.named_modules() if name in reports))


def _turn_off_fused_encoders(model: nn.Module) -> None:
    """torch's fast path for encoders would read the weights as dense ones, and feed the layers nested tensors."""
    switches = {nn.TransformerEncoder: "use_nested_tensor", nn.TransformerEncoderLayer: "activation_relu_or_gelu"}
    for module in model.modules():
        for kind, switch in switches.items():
            if isinstance(module, kind) and any(isinstance(p, MXTensor) for p in module.parameters()):
                setattr(module, switch, False)


def _check_backend_serves(candidate: Candidate, config: MXInferenceConfig) -> None:
    name, layer = candidate.layers[0]
    weight: Any = layer.weight
    n, k = weight.movedim(candidate.axis, 1).shape
    activation = None if config.activation is None else as_format(config.activation)
    has_bias = any(getattr(user, "bias", None) is not None for _, user in candidate.layers)
    product = Product(1, n, k, weight.dtype, as_format(config.weight), activation, config.block_size, has_bias)
    try:
        choose_route(product, hardware_of(weight.device), config.backend)
    except RuntimeError as error:
        raise RuntimeError(f"layer {name or '(the model)'}: {error} The model is unchanged.") from None


def _convert(candidate: Candidate, config: MXInferenceConfig) -> LayerReport:
    name, layer = candidate.layers[0]
    weight: Any = layer.weight
    shape = () if weight is None or nn.parameter.is_lazy(weight) else tuple(weight.shape)
    before = _stored_bytes(weight) if shape else 0
    if candidate.skipped:
        return LayerReport(name=name, shape=shape, bytes_before=before, bytes_after=before, skipped=candidate.skipped)

    packed = to_mx(weight, config.weight, _rounding_for(config.weight, config), candidate.axis, config.block_size)
    sqnr_db = None if weight.is_meta else _sqnr_db(weight, packed)
    spec = packed._spec._replace(backend=config.backend)
    if config.activation is not None:
        rounding = _rounding_for(config.activation, config)
        spec = spec._replace(activation=as_format(config.activation).value, activation_rounding=rounding.value)
    parameter = nn.Parameter(packed._with(packed._data, packed._scale, spec), requires_grad=False)
    for module, attribute in candidate.owners:
        setattr(module, attribute, parameter)
    after = _stored_bytes(packed)
    return LayerReport(
        name=name, shape=shape, bytes_before=before, bytes_after=after, format=spec.format, sqnr_db=sqnr_db
    )


def _rounding_for(fmt: FormatLike, config: MXInferenceConfig) -> Rounding:
    return as_format(fmt).best_rounding if config.rounding is None else as_rounding(config.rounding)


def _stored_bytes(t: torch.Tensor) -> int:
    return t._data.nbytes + t._scale.nbytes if isinstance(t, MXTensor) else t.numel() * t.element_size()


def _sqnr_db(weight: torch.Tensor, packed: MXTensor) -> float:
    dense, blocks = weight.movedim(packed.axis, 1), packed.movedim(packed.axis, 1)
    squares = []
    for tile in row_tiles(len(dense), dense.shape[1], dense.device):
        exact = dense[tile].float()
        squares.append(torch.stack([exact.norm(), (exact - blocks[tile].dequantize().float()).norm()]))
    signal, noise = torch.stack(squares).norm(dim=0).tolist() if squares else (0.0, 0.0)
    return 20 * math.log10(signal / noise) if noise else math.inf
