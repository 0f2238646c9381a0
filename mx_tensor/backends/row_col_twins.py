"""The grouped fp8 matmuls of `kernels.grouped_folded` in plain torch, for Triton's interpreter, which runs no Gluon."""

import itertools

import torch

from ..torch_internals import without_autocast


def _product(a: torch.Tensor, a_scale: torch.Tensor, b: torch.Tensor, b_scale: torch.Tensor) -> torch.Tensor:
    with without_autocast():
        total = a.view(torch.float8_e4m3fn).float() @ b.view(torch.float8_e4m3fn).float().t()
    return total * a_scale[:, None] * b_scale


def times_stack(
    a_data: torch.Tensor,
    a_scale: torch.Tensor,
    b_data: torch.Tensor,
    b_scale: torch.Tensor,
    offsets: torch.Tensor,
    m: int,
    n: int,
    dtype: torch.dtype,
    b_is_columns: bool,
) -> torch.Tensor:
    out, k, length = a_data.new_zeros(m, n, dtype=dtype), a_data.shape[1], b_data.shape[1] // len(offsets)
    for expert, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        own = slice(expert * n, (expert + 1) * n)
        b = b_data[:n, expert * length : expert * length + k] if b_is_columns else b_data[own]
        out[start:end] = _product(a_data[start:end], a_scale[start:end], b, b_scale[own])
    return out


def sum_over_groups(
    a_data: torch.Tensor,
    a_scale: torch.Tensor,
    b_data: torch.Tensor,
    b_scale: torch.Tensor,
    starts: torch.Tensor,
    m: int,
    n: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    groups = zip(itertools.pairwise(starts.tolist()), a_scale.view(-1, m), b_scale.view(-1, n), strict=True)
    products = [_product(a_data[:m, i:j], of_a, b_data[:n, i:j], of_b) for (i, j), of_a, of_b in groups]
    return torch.stack(products).to(dtype)
