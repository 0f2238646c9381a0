"""Which backend computes a matmul, and why. Nothing here touches a tensor or a device."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..numerics.settings import Matmul
from .common.hardware import Hardware
from .matmul import cpu, dequantize, dot_scaled, fused, portable, reference, scaled_mm, triton_fp8
from .matmul.backend import Backend

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        reference.Reference(),
        fused.Fused(),
        dequantize.Dequantize(),
        scaled_mm.ScaledMM(),
        triton_fp8.TritonFP8(),
        portable.Portable(),
        dot_scaled.DotScaled(),
        cpu.CPU(),
    )
}


@dataclass(frozen=True)
class Route:
    """The backend that computes a matmul, and the reason for it. `explain_route` gives one."""

    backend: str
    """Its name, which a config's `backend` also takes."""
    reason: str
    """In words for people, which may change."""

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}"


def check_backend(name: str) -> None:
    if name not in ("auto", *BACKENDS):
        raise ValueError(f"unknown backend {name!r}; use one of auto, {', '.join(BACKENDS)}")


def choose_route(matmul: Matmul, hardware: Hardware) -> Route:
    """The cheapest backend, or the one that the settings force. Raises if that one cannot serve."""
    if matmul.settings.backend != "auto":
        return Route(_forced(matmul, hardware).name, "the config asks for it")
    backend = min(_able(BACKENDS.values(), matmul, hardware), key=lambda backend: backend.cost(matmul, hardware))
    is_stand_in = backend.uses_triton and hardware.only_portable_because
    return Route(backend.name, is_stand_in or backend.reason(matmul, hardware))


def choose_grouped(matmul: Matmul, experts: int, has_offsets: bool, hardware: Hardware) -> Backend | None:
    """The backend that multiplies by all the experts at once, if there is one."""
    able = {
        name: b for name, b in BACKENDS.items() if experts <= (b.most_groups if has_offsets else b.most_equal_groups)
    }
    if matmul.settings.backend != "auto":
        return _forced(matmul, hardware) if matmul.settings.backend in able else None
    backends = _able(able.values(), matmul, hardware)
    return min(backends, key=lambda backend: backend.grouped_cost(matmul, experts, hardware), default=None)


def _able(backends: Iterable[Backend], matmul: Matmul, hardware: Hardware) -> list[Backend]:
    """Those that can serve, less those that only run when forced."""
    return [
        backend
        for backend in backends
        if not (backend.uses_triton and hardware.interpreted)
        and not (backend.is_tuned and hardware.only_portable_because)
        and not backend.obstacle(matmul, hardware)
    ]


def _forced(matmul: Matmul, hardware: Hardware) -> Backend:
    weight, _, activation, _, name, _ = matmul.settings
    check_backend(name)
    if reason := BACKENDS[name].obstacle(matmul, hardware):
        others = ", ".join(f'"{other.name}"' for other in BACKENDS.values() if not other.obstacle(matmul, hardware))
        operands = f"{weight} x {activation or str(matmul.dtype).removeprefix('torch.')}"
        raise RuntimeError(
            f'backend "{name}" cannot serve {operands} on {hardware}: {reason}. '
            f'Use backend="auto", or one that can: {others}.'
        )
    return BACKENDS[name]
