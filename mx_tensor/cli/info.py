"""What is installed, what the devices can do, and the routes that follow."""

import importlib.metadata
import itertools
import platform

import torch

from ..backends.common.architectures import KNOWN
from ..backends.common.hardware import Hardware, hardware_of
from ..backends.routing import choose_route
from ..numerics.formats import Format
from ..numerics.settings import Matmul, Settings

_WIDTH = 4096
_ROW_COUNTS = (1, 32, 256, 8192)
_PAIRS = [*((fmt, None) for fmt in Format), (Format.mxfp4, Format.mxfp8_e4m3), *((fmt, fmt) for fmt in Format)]


def describe_machine(version: str) -> str:
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]
    sections = ["\n".join(f"{name:13}{found}" for name, found in _versions(version).items())]
    for hardware, alike in itertools.groupby(devices, hardware_of):
        sections.append(f"{', '.join(map(str, alike))}: {describe_hardware(hardware)}")
    return "\n\n".join(sections)


def _versions(own: str) -> dict[str, str]:
    versions = {"mx_tensor": own, "Python": platform.python_version(), "torch": torch.__version__}
    if torch.version.hip or torch.version.cuda:
        versions["ROCm" if torch.version.hip else "CUDA"] = str(torch.version.hip or torch.version.cuda)
    # Triton comes under other names with some builds of torch.
    distributions = importlib.metadata.packages_distributions()
    for package in ("triton", "transformers"):
        names = distributions.get(package)
        versions[package] = importlib.metadata.version(names[0]) if names else "not installed"
    return versions


def describe_hardware(hardware: Hardware) -> str:
    architecture, lines = hardware.architecture, [str(hardware)]
    if architecture.name in KNOWN and not hardware.interpreted:
        fp8 = {None: "none", "ocp": "OCP", "fnuz": "fnuz"}[architecture.fp8]
        matrix, scaled = ("yes" if has else "no" for has in (architecture.fp8_matrix, architecture.block_scaled))
        lines.append(f"fp8 types: {fp8}; fp8 matrix instructions: {matrix}; block-scaled ones: {scaled}")
    elif hardware.prefers_kernels:
        lines.append("This architecture is not in our table, so it takes only the portable kernels.")
    if not hardware.prefers_kernels:
        route = choose_route(Matmul(1, _WIDTH, _WIDTH, torch.bfloat16, Settings(Format.mxfp4)), hardware)
        return "\n".join([*lines, f"Every format takes the route {route}."])
    lines.append(f"Routes of a {_WIDTH} x {_WIDTH} bfloat16 layer, by the number of input rows:")
    table = [["weight", "activation", *map(str, _ROW_COUNTS)]]
    for weight, activation in _PAIRS:
        settings = Settings(weight, weight.scale_type.block_size, activation)
        matmuls = (Matmul(m, _WIDTH, _WIDTH, torch.bfloat16, settings) for m in _ROW_COUNTS)
        table.append([weight.value, str(activation or "-"), *(choose_route(m, hardware).backend for m in matmuls)])
    return "\n".join(lines + ["".join(f"{cell:12}" for cell in row).rstrip() for row in table])
