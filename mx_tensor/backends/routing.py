"""Which backend computes a product, and why. Nothing here touches a tensor or a device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..numerics.formats import Format
from .hardware import Hardware

BACKENDS = ("auto", "torch", "triton", "dequantize", "scaled_mm")

# The most input rows for which the fused kernel wins on Hopper, by the bits of a weight. fp6 loads slowly, because
# its blocks do not fill whole 16-byte vectors.
_FUSED_BEATS_FOLD_UP_TO = {4: 256, 6: 128, 8: 256}
_FUSED_BEATS_DEQUANTIZE_UP_TO = {4: 512, 6: 192, 8: 384}


class Product(NamedTuple):
    """An [m, k] input of `dtype` times the transpose of an [n, k] MX weight."""

    m: int
    n: int
    k: int
    dtype: torch.dtype
    weight: Format
    activation: Format | None = None
    block_size: int = 32


@dataclass(frozen=True)
class Route:
    """The backend that computes a product, and the reason for it."""

    backend: str
    reason: str

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}"


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; use one of {', '.join(BACKENDS)}")


def choose_route(product: Product, hardware: Hardware, backend: str = "auto") -> Route:
    """The fastest route for `product`, or the one that `backend` forces. Raises if that one cannot serve."""
    if backend != "auto":
        check_backend(backend)
        if obstacle := _obstacle(backend, product, hardware):
            raise RuntimeError(f'backend "{backend}" cannot serve this product: {obstacle}. Use backend="auto".')
        return Route(backend, "the config asks for it")
    if hardware.interpreted:
        return Route("torch", "Triton is set to interpret its kernels, which is slow")
    if obstacle := _obstacle("dequantize", product, hardware):
        return Route("torch", obstacle)

    no_fold = _obstacle("scaled_mm", product, hardware)
    if product.m > (rows := _FUSED_BEATS_FOLD_UP_TO[product.weight.bits]) and not no_fold:
        return Route("scaled_mm", f"above {rows} rows, fp8 tensor cores repay folding the scales into e4m3")
    if obstacle := _obstacle("triton", product, hardware):
        return Route("dequantize", obstacle)
    if product.m > (rows := _FUSED_BEATS_DEQUANTIZE_UP_TO[product.weight.bits]):
        return Route("dequantize", f"above {rows} rows, decoding the weight once is cheapest, and {no_fold}")
    return Route("triton", "with few rows, reading the weight is the cost, so it is decoded in registers")


def _obstacle(backend: str, product: Product, hardware: Hardware) -> str | None:
    """Why `backend` cannot compute `product`, or None if it can."""
    if backend == "torch":
        return None
    if hardware.no_kernels_because:
        return hardware.no_kernels_because
    if product.dtype == torch.float64:
        return "the kernels do not compute in float64"
    if backend == "dequantize":
        return None
    if product.dtype == torch.float32:
        return "the tensor-core kernels take bfloat16 or float16 inputs, not float32"
    if backend == "triton":
        return None if product.block_size == 32 else f"the fused kernel takes blocks of 32, not {product.block_size}"
    if product.activation is None:
        return "the fp8 product needs MX activations"
    if product.weight.is_integer or product.activation.is_integer:
        return "mxint8 does not fit the fp8 product's e4m3"
    return None
