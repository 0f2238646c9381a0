"""What a device can run, as a plain record that tests can write for any GPU."""

import functools
import importlib.util
import os
import warnings
from dataclasses import dataclass, replace

import torch

from ...kernels.cpu.library import library
from ...numerics.formats import Format
from .architectures import KNOWN, Architecture, architecture_named


@dataclass(frozen=True, kw_only=True)
class Hardware:
    name: str
    architecture: Architecture
    has_triton: bool = True
    triton_version: tuple[int, ...] | None = None
    """Read only if a route of its architecture depends on it, since that imports Triton."""
    interpreted: bool = False
    """The kernels run under Triton's interpreter: right, but too slow to pick unasked."""
    sm_count: int = 132
    bandwidth: float = 4.8e12
    """Of the device's memory, in bytes a second. The defaults are an H200's."""
    only_portable_because: str | None = None
    """Set once Triton has failed to compile a tuned kernel for it."""
    instruction_set: str | None = None
    """That of our C kernels, if it is a CPU that runs them."""
    no_cpu_kernels_because: str | None = "it is not a CPU"

    def __str__(self) -> str:
        if self.interpreted:
            return f"{self.name} (interpreted)"
        return self.name if self.name == self.architecture.name else f"{self.name} ({self.architecture.name})"

    @property
    def no_kernels_because(self) -> str | None:
        if not self.architecture.triton:
            return f"there are no kernels for {self.architecture.name}"
        return None if self.has_triton else "Triton is not installed (pip install triton)"

    @functools.cached_property
    def prefers_kernels(self) -> bool:
        return self.no_kernels_because is None and not self.interpreted


_COMPILE_ERRORS: dict[str, str] = {}
"""By the name of the GPU, so that several of a kind give one warning."""


def give_up_tuned_kernels(device: torch.device, error: Exception) -> None:
    """From now on, only a forced backend tries one on this kind of device."""
    name = hardware_of(device).name
    if name not in _COMPILE_ERRORS:
        _COMPILE_ERRORS[name] = str(error)
        hardware_of.cache_clear()
        warnings.warn(
            f"{error}. On {name}, mx_tensor takes its portable kernels from now on, which are slower; "
            "upgrade mx_tensor, or install an earlier Triton",
            stacklevel=2,
        )


@functools.cache
def hardware_of(device: torch.device) -> Hardware:
    hardware = _described(device)
    if device.type == "cpu":
        _, instruction_set, _, missing_because = library()
        hardware = replace(hardware, instruction_set=instruction_set, no_cpu_kernels_because=missing_because)
    return replace(hardware, only_portable_because=_COMPILE_ERRORS.get(hardware.name))


def _described(device: torch.device) -> Hardware:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    has_triton = importlib.util.find_spec("triton") is not None
    if os.environ.get("TRITON_INTERPRET") == "1" and device.type in ("cpu", "cuda"):
        return Hardware(name=name, architecture=KNOWN["sm_90"], has_triton=has_triton, interpreted=True)
    if device.type != "cuda":
        return Hardware(name=name, architecture=Architecture(name), has_triton=has_triton)
    properties = torch.cuda.get_device_properties(device)
    # The clock is in kHz, with two transfers a tick. Some virtual GPUs report none.
    bandwidth = properties.memory_clock_rate * 2e3 * properties.memory_bus_width / 8 or Hardware.bandwidth
    architecture = _architecture_of(device)
    return Hardware(
        name=name,
        architecture=architecture,
        has_triton=has_triton,
        triton_version=triton_version() if has_triton and architecture.dot_scaled_from else None,
        sm_count=properties.multi_processor_count,
        bandwidth=bandwidth,
    )


def triton_version() -> tuple[int, ...]:
    """From the module, because its distribution goes by several names."""
    return tuple(map(int, importlib.import_module("triton").__version__.split(".")[:2]))


def _architecture_of(device: torch.device) -> Architecture:
    if torch.version.hip:
        # Settings follow the name, as in "gfx942:sramecc+:xnack-".
        return architecture_named(torch.cuda.get_device_properties(device).gcnArchName.split(":")[0])
    architecture = architecture_named("sm_{}{}".format(*torch.cuda.get_device_capability(device)))
    if Format.mxfp4 in architecture.torch_block_scaled and "-DUSE_MSLK" not in torch.__config__.show():
        # On CUDA, torch's fp4 matmul comes from that library, which some builds leave out.
        return replace(architecture, torch_block_scaled=(Format.mxfp8_e4m3,))
    return architecture
