"""Products in which each group of the input's rows has a weight of its own: routes and custom ops.

The parts are [experts, N, bytes]. `offsets` has the end of each group, and None stands for equal groups. Rows past the
last offset give zeros.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from .. import kernels
from ..kernels.common.errors import CompileError
from ..numerics.formats import Format, as_format
from ..numerics.rounding import as_rounding
from ..torch_internals import grouped_mm, without_autocast
from . import casts
from .hardware import give_up_tuned_kernels, hardware_of
from .linear import linear as routed_linear
from .matmul.support import Product
from .ops import custom_op, fake_of
from .routing import choose_grouped_route, forced_backend_failed

# From this many rows an expert, decoding each weight once beats the portable kernel.
_ROWS_TO_DEQUANTIZE = 256


@functools.lru_cache(maxsize=4096)
def _route(dtype: torch.dtype, fmt: Format, block_size: int, searched: int, device: torch.device, backend: str) -> str:
    return choose_grouped_route(Product(1, 1, 1, dtype, fmt, None, block_size), searched, hardware_of(device), backend)


def _each_expert(
    x: torch.Tensor, offsets: torch.Tensor | None, experts: int, width: int, multiply: Callable[..., torch.Tensor]
) -> torch.Tensor:
    """Only those that have rows. It reads the offsets on the host."""
    ends = [(expert + 1) * (len(x) // experts) for expert in range(experts)] if offsets is None else offsets.tolist()
    bounds, out = list(itertools.pairwise([0, *ends])), x.new_zeros(len(x), width)
    if not all(start <= end <= len(x) for start, end in bounds):
        raise ValueError(f"offs must be the running total of the groups' sizes, rising from 0 to at most {len(x)} rows")
    with without_autocast():
        for expert, (start, end) in enumerate(bounds):
            if start < end:
                out[start:end] = multiply(x[start:end], expert)
    return out


@custom_op
def grouped_linear(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    offsets: torch.Tensor | None,
    fmt: str,
    block_size: int,
    activation: str | None,
    rounding: str,
    backend: str,
) -> torch.Tensor:
    """`x[rows] @ weight[expert].T` for each expert."""
    (experts, n, _), k, weight = data.shape, x.shape[1], as_format(fmt)
    if x.numel() * data.numel() == 0:
        return x.new_zeros(len(x), n)
    cast = None if activation is None else as_format(activation), as_rounding(rounding)
    route = _route(x.dtype, weight, block_size, 0 if offsets is None else experts, x.device, backend)
    offsets = None if offsets is None else offsets.contiguous()
    if route == "triton":
        try:
            return kernels.grouped_gemm_sm90.linear(x, data, scale, offsets, weight, *cast)
        except CompileError as error:
            if backend != "auto":
                raise forced_backend_failed(backend, error) from error
            give_up_tuned_kernels(x.device, error)
            _route.cache_clear()
            route = "portable"
    if route == "portable":
        x = x if activation is None else kernels.activation_cast.stage(x, *cast, block_size)
        return kernels.grouped_portable.multiply(x, data, scale, offsets, k, weight, block_size, False)
    settings = None, weight, block_size, *cast, backend
    return _each_expert(x, offsets, experts, n, lambda rows, e: routed_linear(rows, data[e], scale[e], *settings))


@fake_of(grouped_linear)
def _(x: torch.Tensor, data: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape[0], data.shape[1])


def _repays_dequantizing(x: torch.Tensor, experts: int, length: int) -> bool:
    """And whether torch's own product takes the operands, which on Hopper it multiplies without waiting."""
    is_aligned = x.is_contiguous() and x.data_ptr() % 16 == x.shape[1] % 8 == length % 8 == 0
    return is_aligned and x.dtype == torch.bfloat16 and experts < 1024 and len(x) >= _ROWS_TO_DEQUANTIZE * experts


@custom_op
def grouped_across_blocks(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    offsets: torch.Tensor | None,
    length: int,
    fmt: str,
    block_size: int,
    backend: str,
) -> torch.Tensor:
    """`x[rows] @ weight[expert]` for each expert of [N, length], as backward needs. It casts no input."""
    experts, weight = len(data), as_format(fmt)
    if x.numel() * data.numel() == 0:
        return x.new_zeros(len(x), length)
    route = _route(x.dtype, weight, block_size, 0 if offsets is None else experts, x.device, backend)
    offsets = None if offsets is None else offsets.contiguous()
    if route == "triton" and offsets is not None and _repays_dequantizing(x, experts, length):
        out = grouped_mm(x, casts.dequantize(data, scale, weight, length, x.dtype), offsets)
        # torch leaves these rows unwritten.
        return out.masked_fill_(torch.arange(len(x), device=x.device)[:, None] >= offsets[-1], 0)
    if route != "each expert":
        return kernels.grouped_portable.multiply(x, data, scale, offsets, length, weight, block_size, True)

    def multiply(rows: torch.Tensor, expert: int) -> torch.Tensor:
        return rows @ casts.dequantize(data[expert], scale[expert], weight, length, x.dtype)

    return _each_expert(x, offsets, experts, length, multiply)


@fake_of(grouped_across_blocks)
def _(
    x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor, offsets: object, length: int, *_: object
) -> torch.Tensor:
    return x.new_empty(x.shape[0], length)


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, data, scale, offsets, fmt, block_size, _, _, backend = inputs
    ctx.settings = x.shape[1], fmt, block_size, backend
    ctx.save_for_backward(data, scale, offsets)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """For graphs that call the op itself, as exported ones do."""
    return grouped_across_blocks(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 8


torch.library.register_autograd(grouped_linear, _backward, setup_context=_save_weight)
