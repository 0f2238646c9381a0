"""What each backend needs of a product and of the hardware. Each check says why it cannot serve, or gives None."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ...numerics.formats import Format
from ..architectures import KNOWN, Architecture
from ..hardware import Hardware


class Product(NamedTuple):
    """An [m, k] input of `dtype` times the transpose of an [n, k] MX weight."""

    m: int
    n: int
    k: int
    dtype: torch.dtype
    weight: Format
    activation: Format | None = None
    block_size: int = 32
    has_bias: bool = False


def obstacle(backend: str, product: Product, hardware: Hardware) -> str | None:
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
    return _CHECKS[backend](product, hardware)


def _lacks(architecture: Architecture, what: str) -> str:
    return f"{architecture.name} {'has no' if architecture.name in KNOWN else 'is not known to have'} {what}"


def _fused(product: Product, hardware: Hardware) -> str | None:
    return None if product.block_size == 32 else f"the fused kernel takes blocks of 32, not {product.block_size}"


def _folding(product: Product, hardware: Hardware) -> str | None:
    architecture = hardware.architecture
    if product.activation is None:
        return "the fp8 product needs MX activations"
    if product.weight.is_integer or product.activation.is_integer:
        return "mxint8 does not fit the fp8 product's e4m3"
    if not architecture.fp8_matrix:
        return _lacks(architecture, "matrix instructions for e4m3")
    if architecture.fp8 == "fnuz":
        return f"the e4m3 of {architecture.name} is the fnuz kind, not that of MX"
    if not architecture.torch_row_scaled:
        return "scales are folded into e4m3 only on Ada and Hopper"
    if product.dtype not in architecture.torch_row_scaled:
        return f"on {architecture.name}, the fp8 product takes only bfloat16 inputs"
    return None


def _folding_in_registers(product: Product, hardware: Hardware) -> str | None:
    if not hardware.architecture.wgmma:
        return "our fp8 kernel needs Hopper's wgmma instructions"
    if reason := _folding(product, hardware):
        return reason
    if hardware.interpreted:
        return "Triton's interpreter cannot run this kernel"
    if product.weight is not Format.mxfp4 or product.block_size != 32 or product.n % 8:
        return "our fp8 kernel takes mxfp4 weights in blocks of 32, with a multiple of 8 output features"
    return None


def _dot_scaled(product: Product, hardware: Hardware) -> str | None:
    architecture = hardware.architecture
    # On Hopper, Triton emulates them. That is slow, but lets the kernel be tested there.
    if not (architecture.block_scaled or architecture.wgmma):
        return _lacks(architecture, "block-scaled matrix instructions")
    if product.activation is None:
        return "the block-scaled product needs MX activations"
    for fmt in (product.weight, product.activation):
        if fmt.bits == 6 or fmt.is_integer:
            return f"the block-scaled product takes fp8 and fp4, not {fmt}"
    if product.block_size != 32:
        return f"the block-scaled product takes blocks of 32, not {product.block_size}"
    return None


def _scaled_mm(product: Product, hardware: Hardware) -> str | None:
    architecture, fmt = hardware.architecture, product.weight
    if not architecture.block_scaled:
        return _folding(product, hardware)
    if reason := _dot_scaled(product, hardware):
        return reason
    if product.activation is not fmt or fmt not in architecture.torch_block_scaled:
        pairs = " and ".join(f"{known} x {known}" for known in architecture.torch_block_scaled)
        return f"on {architecture.name}, torch's block-scaled product takes only {pairs}"
    if fmt is Format.mxfp4 and product.dtype != torch.bfloat16 and not architecture.is_amd:
        return "torch's mxfp4 product gives only bfloat16"  # whatever it is asked for
    if product.has_bias and (architecture.is_amd or fmt is Format.mxfp4):
        # ROCm refuses one, and CUDA's fp4 product ignores it. Adding it afterwards would round twice.
        return f"on {architecture.name}, torch's {fmt} product takes no bias"
    n_multiple, k_multiple = (32, 128) if architecture.is_amd else (16, 32)
    if product.n % n_multiple or product.k % k_multiple:
        return f"torch's block-scaled product takes multiples of {n_multiple} output and {k_multiple} input features"
    return None


_CHECKS: dict[str, Callable[[Product, Hardware], str | None]] = {
    "triton": _fused,
    "portable": lambda product, hardware: None,
    "triton_fp8": _folding_in_registers,
    "scaled_mm": _scaled_mm,
    "dot_scaled": _dot_scaled,
}
