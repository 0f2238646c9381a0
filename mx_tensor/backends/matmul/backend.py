"""What a backend is asked, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from ... import kernels
from ...kernels.common.arguments import PackedCall
from ...numerics import tiled
from ...numerics.parts import Parts
from ...numerics.settings import Matmul, Settings
from ..common.hardware import Hardware

Call = Callable[[torch.Tensor, Parts, Any], torch.Tensor]
"""Takes an input that is not empty, the weight's parts, and the contiguous bias or None; if grouped, the offsets."""


class Backend(ABC):
    """One way to compute a matmul. Only what `prepare` gives may touch a tensor or a device."""

    name: str
    uses_triton = True
    """Then it is asked only about hardware, dtypes and scale types that have kernels."""
    is_tuned = False
    """Then it is given up for the others if this Triton cannot compile its kernels."""
    takes_groups = False
    """Then it has `prepare_grouped`. The others multiply by one expert at a time."""

    def why_not(self, matmul: Matmul, hardware: Hardware) -> str | None:
        """Why it cannot serve, or None if it can."""
        return None

    @abstractmethod
    def cost(self, matmul: Matmul, hardware: Hardware) -> float:
        """As `costs` defines it. The cheapest backend that can serve is picked."""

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
        no_kernels = hardware.no_kernels_because or kernels.why_none_for(matmul.dtype, matmul.settings.weight)
        no_cast = (activation := matmul.settings.activation) and kernels.why_none_for(matmul.dtype, activation)
        return no_kernels or no_cast or self.why_not(matmul, hardware)

    def after_activation_cast(self, call: Call, settings: Settings) -> Call:
        """For a `call` that takes its input as it comes: rounds that to MX first, if the settings say so."""
        _, block_size, fmt, rounding, _ = settings
        if fmt is None:
            return call

        def rounded(x: torch.Tensor) -> torch.Tensor:
            if self.uses_triton:
                return kernels.activation_cast.cast(x, fmt, rounding, block_size)
            return tiled.dequantize(tiled.quantize(x, fmt, rounding, block_size), fmt, x.shape[1], x.dtype)

        return lambda x, weight, other: call(rounded(x), weight, other)


def why_not_on_tensor_cores(matmul: Matmul) -> str | None:
    if matmul.dtype == torch.float32:
        return "the tensor-core kernels take bfloat16 or float16 inputs, not float32"
    return None
