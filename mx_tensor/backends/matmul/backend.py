"""What a backend is asked, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from ... import kernels
from ...kernels.common.arguments import PackedCall
from ...numerics.parts import Parts
from ...numerics.settings import Matmul, Settings
from ..common import casts
from ..common.hardware import Hardware

Call = Callable[[torch.Tensor, Parts, Any], torch.Tensor]
"""Takes an input that is not empty, the weight's parts, and the contiguous bias or None; if grouped, the offsets."""
MOST_OFFSETS = 1024
"""Each program of a grouped kernel holds them all."""


class Backend(ABC):
    """One way to compute a matmul. Only what `prepare` gives may touch a tensor or a device."""

    name: str
    uses_triton = True
    """Then it is asked only about hardware and dtypes that have kernels."""
    is_tuned = False
    """Then it is given up for the others if this Triton cannot compile its kernels."""
    most_groups = most_equal_groups = 0
    """That `prepare_grouped` takes, with offsets and without. Past that, it multiplies by one expert at a time."""

    def why_not(self, matmul: Matmul, hardware: Hardware) -> str | None:
        """Why it cannot serve, or None if it can."""
        return None

    @abstractmethod
    def cost(self, matmul: Matmul, hardware: Hardware) -> float:
        """As `costs` defines it. The cheapest backend that can serve is picked."""

    def grouped_cost(self, matmul: Matmul, experts: int, hardware: Hardware) -> float:
        """A rank among the backends that take groups, for m rows that the experts share."""
        raise NotImplementedError

    @abstractmethod
    def reason(self, matmul: Matmul, hardware: Hardware) -> str:
        """What `explain_route` says when it is picked."""

    @abstractmethod
    def prepare(self, matmul: Matmul, hardware: Hardware) -> Call:
        """Runs once for each matmul and device, so whatever it settles costs a call nothing."""

    def shortcut(
        self, matmul: Matmul, hardware: Hardware, device: torch.device, shape: tuple[int, ...], otherwise: PackedCall
    ) -> PackedCall:
        """May save host time on `otherwise`, which runs what `prepare` gave, and views the output as `shape`."""
        return otherwise

    def prepare_grouped(self, matmul: Matmul, hardware: Hardware, across_blocks: bool) -> Call:
        """For experts of [n, k]. The sum runs over k, or over n if `across_blocks`."""
        raise NotImplementedError

    def prepare_gathered(self, matmul: Matmul, hardware: Hardware) -> Callable[..., torch.Tensor] | None:
        """For m rows with an expert each. The call takes the input, the parts, the biases and the experts' indices."""
        return None

    def obstacle(self, matmul: Matmul, hardware: Hardware) -> str | None:
        if not self.uses_triton:
            return self.why_not(matmul, hardware)
        return hardware.no_kernels_because or kernels.why_none_for(matmul.dtype) or self.why_not(matmul, hardware)

    def after_activation_cast(self, call: Call, settings: Settings) -> Call:
        """For a `call` that takes its input as it comes: rotates that and rounds it first, if the settings say so."""
        if settings.activation is None and settings.hadamard is None:
            return call

        def multiply(x: torch.Tensor, weight: Parts, other: torch.Tensor | None) -> torch.Tensor:
            return call(self.rounded(x, settings, calibrated_scales(len(x), weight, other)), weight, other)

        return multiply

    def rounded(self, x: torch.Tensor, settings: Settings, calibrated: torch.Tensor | None) -> torch.Tensor:
        """The input, rotated as the weight is, and then cast to the activations' format and back."""
        fmt, rounding, size = settings.activation, settings.rounding, settings.activation_block_size
        if self.uses_triton:
            scales = tensor_scales(x, settings, calibrated)
            return kernels.activation_cast.cast(x, fmt, rounding, size, tensor_scale=scales, hadamard=settings.hadamard)
        x = casts.rotate(x, settings.hadamard)
        return (
            x if fmt is None else casts.round_trip(x, fmt, rounding, size, calibrated if fmt.has_tensor_scale else None)
        )


def calibrated_scales(rows: int, weight: Parts, offsets: torch.Tensor | None) -> torch.Tensor | None:
    """For each row of the input, the activation scale of its weight, if that has one. Only experts have `offsets`."""
    if (scale := weight.activation_scale) is None:
        return None
    if scale.ndim == 2:
        return scale[:1].expand(rows, 1)
    row = torch.arange(rows, dtype=torch.int32, device=scale.device)
    expert = row // (rows // len(scale)) if offsets is None else torch.searchsorted(offsets[:-1], row, right=True)
    return scale[:, 0].index_select(0, expert)


def tensor_scales(x: torch.Tensor, settings: Settings, calibrated: torch.Tensor | None) -> torch.Tensor | None:
    """For each row of an input. Without a calibrated one each has its own, so that no token bears on another."""
    if (fmt := settings.activation) is None or not fmt.has_tensor_scale:
        return None
    return kernels.quantize.row_scales(x, fmt, settings.hadamard) if calibrated is None else calibrated


def why_not_on_tensor_cores(matmul: Matmul) -> str | None:
    if matmul.dtype == torch.float32:
        return "the tensor-core kernels take bfloat16 or float16 inputs, not float32"
    return None
