"""Which backend computes a product, and why. Nothing here touches a tensor or a device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..numerics.formats import Format
from . import costs
from .hardware import Hardware

BACKENDS = ("auto", "torch", "triton", "dequantize", "scaled_mm", "triton_fp8")

_REASONS = {
    "triton": "with this many rows, it is cheapest to decode the weight in registers",
    "triton_fp8": "with this many rows, it is cheapest to fold the weight in registers, for the fp8 tensor cores",
    "scaled_mm": "with this many rows, fp8 tensor cores repay folding the scales into e4m3",
    "dequantize": "with this many rows, decoding the weight once is cheapest",
}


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

    obstacles = {name: _obstacle(name, product, hardware) for name in _REASONS}
    # An empty product costs nothing on any route.
    sizes = max(product.m, 1), max(product.n, 1), max(product.k, 1), product.weight.bits, hardware
    ranked = sorted(_REASONS, key=lambda name: costs.microseconds(name, *sizes, product.activation is not None))
    best = next(name for name in ranked if not obstacles[name])
    if best != "dequantize":
        return Route(best, _REASONS[best])
    if ranked.index("triton") < ranked.index(best):
        return Route(best, str(obstacles["triton"]))
    no_fold = obstacles["scaled_mm"]
    return Route(best, f"{_REASONS[best]}, and {no_fold}" if no_fold else _REASONS[best])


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
    if backend == "scaled_mm":
        return None
    if hardware.interpreted:
        return "Triton's interpreter cannot run this kernel"
    if product.weight is not Format.mxfp4 or product.block_size != 32 or product.n % 8:
        return "our fp8 kernel takes mxfp4 weights in blocks of 32, with a multiple of 8 output features"
    return None
