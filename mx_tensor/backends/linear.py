"""Runs matmuls with packed weights. Each is routed and prepared the first time that it is met.

In a grouped one, each group of the input's rows has a weight of its own, and the parts are [experts, N, bytes].
`offsets` has the end of each group, and None stands for equal groups. Rows past the last offset give zeros.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ..kernels.common.arguments import PackedCall
from ..kernels.common.errors import CompileError
from ..numerics.parts import Parts
from ..numerics.settings import Matmul, Settings
from ..torch_internals import UNSAFE_VIEW, base_of, without_autocast
from .common import casts
from .common.hardware import give_up_tuned_kernels, hardware_of
from .matmul.backend import Backend, Call
from .routing import BACKENDS, choose_grouped, choose_route

Result = TypeVar("Result")
_CACHES: list[Any] = []


def cached_with_routes(function: Callable[..., Result]) -> Callable[..., Result]:
    """Keeps its results until `forget_routes`."""
    _CACHES.append(cached := functools.lru_cache(maxsize=4096)(function))
    return cached


def forget_routes() -> None:
    for cache in _CACHES:
        cache.cache_clear()


def linear(x: torch.Tensor, weight: Parts, bias: torch.Tensor | None, settings: Settings) -> torch.Tensor:
    """`x @ weight.T + bias`, for a matrix `x`."""
    (m, k), n = x.shape, weight.data.shape[0]
    call = _dense_call(x.device, m, n, k, x.dtype, settings, bias is not None)
    return call(x, weight, None if bias is None else bias.contiguous())


def prepare_linear(device: torch.device, matmul: Matmul, batch: tuple[int, ...]) -> PackedCall:
    """`linear` in the least host time, for an input of [*batch, k] that is not empty. The output is no view."""
    (m, n, k), hardware = matmul[:3], hardware_of(device)
    shape = (*batch, n)

    def call(x: torch.Tensor, parts: Sequence[torch.Tensor], bias: torch.Tensor | None) -> torch.Tensor:
        # A single row may have any stride, and kernels are planned for each.
        out = linear(x.as_strided((m, k), (k, 1)), Parts(*parts), bias, matmul.settings)
        return out if len(shape) == 2 and base_of(out) is None else UNSAFE_VIEW.default(out, shape)

    try:
        return BACKENDS[choose_route(matmul, hardware).backend].shortcut(matmul, hardware, device, shape, call)
    except CompileError:
        return call  # It meets the same error, and knows what to do.


def grouped(
    x: torch.Tensor, weight: Parts, offsets: torch.Tensor | None, k: int, settings: Settings, across_blocks: bool
) -> torch.Tensor:
    """`x[rows] @ weight[expert].T` for each expert of [N, k]. If `across_blocks`, without the transpose."""
    experts, n, _ = weight.data.shape
    if x.numel() * weight.data.numel() == 0:
        return x.new_zeros(len(x), k if across_blocks else n)
    call = _grouped_call(x.device, experts, offsets is not None, across_blocks, len(x), n, k, x.dtype, settings)
    return call(x, weight, None if offsets is None else offsets.contiguous())


@cached_with_routes
def _dense_call(device: torch.device, *fields: Any) -> Call:
    """Takes the fields of a Matmul, which is slow to make on every call."""
    matmul, hardware = Matmul(*fields), hardware_of(device)
    backend = BACKENDS[choose_route(matmul, hardware).backend]
    if 0 in matmul[:3]:
        return lambda x, _, bias: x.new_zeros(matmul[:2]).add_(0 if bias is None else bias)
    return _guarded(backend, matmul, lambda: backend.prepare(matmul, hardware), lambda: _dense_call(device, *fields))


@cached_with_routes
def _grouped_call(device: torch.device, experts: int, has_offsets: bool, across_blocks: bool, *fields: Any) -> Call:
    matmul, hardware = Matmul(*fields), hardware_of(device)
    if across_blocks and matmul.settings.backend == "triton_fp8":
        # It needs MX activations, and nothing casts a gradient.
        matmul = matmul._replace(settings=matmul.settings._replace(backend="auto"))
    if (backend := choose_grouped(matmul, experts, has_offsets, hardware)) is None:
        return functools.partial(_each_expert, matmul=matmul, across_blocks=across_blocks)
    prepare = functools.partial(backend.prepare_grouped, matmul, hardware, across_blocks)
    return _guarded(
        backend, matmul, prepare, lambda: _grouped_call(device, experts, has_offsets, across_blocks, *fields)
    )


def _guarded(backend: Backend, matmul: Matmul, prepare: Callable[[], Call], route_again: Callable[[], Call]) -> Call:
    """Triton may refuse a kernel as it is imported, or as it is first launched."""
    if not backend.is_tuned:
        return prepare()
    prepared = functools.cache(prepare)

    def call(x: torch.Tensor, weight: Parts, other: torch.Tensor | None) -> torch.Tensor:
        try:
            return prepared()(x, weight, other)
        except CompileError as error:
            if matmul.settings.backend != "auto":
                cure = 'Use backend="auto", or install an earlier Triton'
                raise RuntimeError(f'backend "{backend.name}" cannot run: {error}. {cure}.') from error
            give_up_tuned_kernels(x.device, error)
        forget_routes()
        return route_again()(x, weight, other)

    return call


def _each_expert(
    x: torch.Tensor, weight: Parts, offsets: torch.Tensor | None, matmul: Matmul, across_blocks: bool
) -> torch.Tensor:
    """Only those that have rows. It reads the offsets on the host."""
    experts, settings = len(weight.data), matmul.settings
    ends = [(expert + 1) * (len(x) // experts) for expert in range(experts)] if offsets is None else offsets.tolist()
    bounds, out = list(itertools.pairwise([0, *ends])), x.new_zeros(len(x), matmul.k if across_blocks else matmul.n)
    if not all(start <= end <= len(x) for start, end in bounds):
        raise ValueError(f"offs must be the running total of the groups' sizes, rising from 0 to at most {len(x)} rows")
    with without_autocast():
        for expert, (start, end) in enumerate(bounds):
            if start < end and across_blocks:
                out[start:end] = x[start:end] @ casts.dequantize(weight.at(expert), settings.weight, matmul.k, x.dtype)
            elif start < end:
                out[start:end] = linear(x[start:end], weight.at(expert), None, settings)
    return out
