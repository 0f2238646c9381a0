"""What a device can run, as a plain record that tests can write for any GPU."""

import functools
import importlib.util
import os
from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class Hardware:
    name: str
    no_kernels_because: str | None = None
    """Why our Triton kernels cannot run here, or None where they can."""
    interpreted: bool = False
    """The kernels run under Triton's interpreter: right, but too slow to pick unasked."""
    processors: int = 132
    bandwidth: float = 4.8e12
    """Of the device's memory, in bytes a second. The defaults are an H200's."""

    @property
    def prefers_kernels(self) -> bool:
        return self.no_kernels_because is None and not self.interpreted


@functools.cache
def hardware_of(device: torch.device) -> Hardware:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    interpreted = os.environ.get("TRITON_INTERPRET") == "1" and device.type in ("cpu", "cuda")
    hopper = device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)
    if not (hopper or interpreted):
        return Hardware(name=name, no_kernels_because=f"the kernels need a Hopper GPU, and the device is {name}")
    if importlib.util.find_spec("triton") is None:
        return Hardware(name=name, no_kernels_because="Triton is not installed (pip install triton)")
    if interpreted:
        return Hardware(name=name, interpreted=True)
    properties = torch.cuda.get_device_properties(device)
    # The clock is in kHz, with two transfers a tick. Some virtual GPUs report none.
    bandwidth = properties.memory_clock_rate * 2e3 * properties.memory_bus_width / 8 or Hardware.bandwidth
    return Hardware(name=name, processors=properties.multi_processor_count, bandwidth=bandwidth)
