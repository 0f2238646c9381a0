"""Which backend computes a product, and why. Nothing here touches a tensor or a device."""

from dataclasses import dataclass

from ..kernels.common.heuristics import takes_few_rows
from . import costs
from .hardware import Hardware
from .matmul.support import Product, obstacle

BACKENDS = ("auto", "torch", "triton", "dequantize", "scaled_mm", "triton_fp8", "portable", "dot_scaled")
TUNED_BACKENDS = ("triton", "scaled_mm", "triton_fp8", "dot_scaled")
"""Those with kernels that the portable ones can stand in for."""

_REASONS = {
    "triton": "with this many rows, it is cheapest to decode the weight in registers",
    "triton_fp8": "with this many rows, it is cheapest to fold the weight in registers, for the fp8 tensor cores",
    "scaled_mm": "with this many rows, fp8 tensor cores repay folding the scales into e4m3",
    "dequantize": "with this many rows, decoding the weight once is cheapest",
}

# Rules for the GPUs whose times we have not measured. The portable kernel decodes the weight again for each tile of
# rows, and the block-scaled products spend launches on casting the input and have tiles of 128 rows.
_MOST_PORTABLE_ROWS = 64
_FEWEST_BLOCK_SCALED_ROWS = 17
_FEWEST_FOLDED_ROWS = 1024
# Each program of a grouped kernel holds all the offsets.
_MOST_OFFSETS = 1024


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
        return _forced(product, hardware, backend)
    if hardware.interpreted:
        return Route("torch", "Triton is set to interpret its kernels, which is slow")
    if reason := obstacle("dequantize", product, hardware):
        return Route("torch", reason)
    if hardware.only_portable_because:
        fuses = product.m <= _MOST_PORTABLE_ROWS and not obstacle("portable", product, hardware)
        return Route("portable" if fuses else "dequantize", hardware.only_portable_because)
    return _by_estimate(product, hardware) if hardware.architecture.wgmma else _by_rule(product, hardware)


def choose_grouped_route(product: Product, offsets: int, hardware: Hardware, backend: str) -> str:
    """Gives "triton" or "portable" for one launch, or else "each expert", which takes the dense routes in turn."""
    if backend not in ("auto", "triton", "portable") or offsets > _MOST_OFFSETS:
        return "each expert"
    if backend != "auto":
        _forced(product, hardware, backend)
    elif hardware.interpreted or obstacle("portable", product, hardware):
        return "each expert"
    elif hardware.only_portable_because:
        return "portable"
    is_tuned = hardware.architecture.wgmma and not hardware.interpreted and not obstacle("triton", product, hardware)
    return "triton" if is_tuned and backend != "portable" else "portable"


def has_tuned_kernel(product: Product, hardware: Hardware) -> bool:
    """Whether the "triton" backend has a kernel of its own for this, or leaves it to the portable one."""
    architecture = hardware.architecture
    if hardware.interpreted or not architecture.mma_sync:
        return False
    converts_elements = architecture.fp8 == "ocp" or not product.weight.storage_dtype.is_floating_point
    return architecture.wgmma or (converts_elements and takes_few_rows(product.m))


def forced_backend_failed(backend: str, error: Exception) -> RuntimeError:
    return RuntimeError(f'backend "{backend}" cannot run: {error}. Use backend="auto", or install an earlier Triton.')


def _forced(product: Product, hardware: Hardware, backend: str) -> Route:
    check_backend(backend)
    if reason := obstacle(backend, product, hardware):
        others = ", ".join(f'"{name}"' for name in BACKENDS[1:] if not obstacle(name, product, hardware))
        operands = f"{product.weight} x {product.activation or str(product.dtype).removeprefix('torch.')}"
        raise RuntimeError(
            f'backend "{backend}" cannot serve {operands} on {hardware}: {reason}. '
            f'Use backend="auto", or one that can: {others}.'
        )
    return Route(backend, "the config asks for it")


def _by_estimate(product: Product, hardware: Hardware) -> Route:
    obstacles = {name: obstacle(name, product, hardware) for name in _REASONS}
    # An empty product costs nothing on any route.
    sizes = max(product.m, 1), max(product.n, 1), max(product.k, 1), product.weight.bits, hardware
    ranked = sorted(_REASONS, key=lambda name: costs.microseconds(name, *sizes, product.activation is not None))
    best = next(name for name in ranked if not obstacles[name])
    if best != "dequantize":
        return Route(best, _REASONS[best])
    if ranked.index("triton") < ranked.index(best):
        return Route(best, str(obstacles["triton"]))
    return _dequantize_since(obstacles["scaled_mm"])


def _by_rule(product: Product, hardware: Hardware) -> Route:
    block_scaled, no_scaled_mm = hardware.architecture.block_scaled, obstacle("scaled_mm", product, hardware)
    if reason := obstacle("portable", product, hardware):
        return Route("dequantize", reason)
    if not obstacle("triton", product, hardware) and has_tuned_kernel(product, hardware):
        return Route("triton", _REASONS["triton"])
    if block_scaled and not no_scaled_mm and product.m >= _FEWEST_BLOCK_SCALED_ROWS:
        return Route("scaled_mm", "the matrix instructions apply the block scales")
    if product.m <= _MOST_PORTABLE_ROWS:
        return Route("portable", "with this many rows, it is cheapest to widen the weight to 16 bits in the kernel")
    if block_scaled and not obstacle("dot_scaled", product, hardware):
        return Route("dot_scaled", f"the matrix instructions apply the block scales, but {no_scaled_mm}")
    if not no_scaled_mm and product.m >= _FEWEST_FOLDED_ROWS:
        return Route("scaled_mm", _REASONS["scaled_mm"])
    return _dequantize_since(no_scaled_mm)


def _dequantize_since(no_scaled_mm: str | None) -> Route:
    return Route("dequantize", _REASONS["dequantize"] + (f", and {no_scaled_mm}" if no_scaled_mm else ""))
