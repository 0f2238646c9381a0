"""What each GPU architecture can do. An unknown one is assumed to have nothing."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import torch

from ...numerics.formats import Format


@dataclass(frozen=True)
class Architecture:
    name: str
    triton: bool = False
    """Triton compiles for it. For a target that it does not know, its compiler may abort the process."""
    fp8: Literal["ocp", "fnuz"] | None = None
    """The kind of its own fp8 types. MX elements are the OCP kind; fnuz reads the same bytes as other numbers."""
    fp8_matrix: bool = False
    block_scaled: bool = False
    """Its matrix instructions apply MX scales themselves."""
    dot_scaled_from: tuple[int, int] | None = None
    """The first Triton that compiles `tl.dot_scaled` to those, unless all that we support do."""
    mma_sync: bool = False
    """It has the warp-wide instruction that `kernels.gemv_mma` is written for."""
    wgmma: bool = False
    """It has the instruction that the kernels named for sm90 are written for."""
    torch_row_scaled: tuple[torch.dtype, ...] = ()
    """The output dtypes of torch's fp8 matmul with a scale for each row, where we fold scales to use it."""
    torch_block_scaled: tuple[Format, ...] = ()
    """The formats, each times itself, of torch's block-scaled matmul."""

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")


_E4M3, _FP4 = Format.mxfp8_e4m3, Format.mxfp4
_AMPERE = Architecture("sm_80", triton=True, mma_sync=True)
_WITH_FP8 = replace(_AMPERE, fp8="ocp", fp8_matrix=True)
_BLACKWELL = replace(_WITH_FP8, name="sm_100", block_scaled=True, torch_block_scaled=(_E4M3,))
_CDNA2 = Architecture("gfx90a", triton=True)
_RDNA4 = Architecture("gfx1200", triton=True, fp8="ocp", fp8_matrix=True)

KNOWN = {
    architecture.name: architecture
    for architecture in (
        _AMPERE,
        replace(_AMPERE, name="sm_86"),
        replace(_WITH_FP8, name="sm_89", torch_row_scaled=(torch.bfloat16,)),
        replace(_WITH_FP8, name="sm_90", wgmma=True, torch_row_scaled=(torch.bfloat16, torch.float16)),
        replace(_BLACKWELL, torch_block_scaled=(_E4M3, _FP4)),
        replace(_BLACKWELL, name="sm_103", torch_block_scaled=(_E4M3, _FP4)),
        replace(_BLACKWELL, name="sm_120"),
        # Earlier, Triton emulates the instructions, and for nvfp4 aborts the process.
        replace(_BLACKWELL, name="sm_121", dot_scaled_from=(3, 8)),
        _CDNA2,
        replace(_CDNA2, name="gfx942", fp8="fnuz", fp8_matrix=True),
        replace(_CDNA2, name="gfx950", fp8="ocp", fp8_matrix=True, block_scaled=True, torch_block_scaled=(_E4M3, _FP4)),
        _RDNA4,
        replace(_RDNA4, name="gfx1201"),
    )
}

# Not in the table, but Triton 3.6 compiles the portable kernels for them.
_OTHER_TRITON_TARGETS = re.compile(r"sm_87|gfx11(0[012]|5[01])")


def architecture_named(name: str) -> Architecture:
    return KNOWN.get(name) or Architecture(name, triton=bool(_OTHER_TRITON_TARGETS.fullmatch(name)))


def lacks(architecture: Architecture, what: str) -> str:
    return f"{architecture.name} {'has no' if architecture.name in KNOWN else 'is not known to have'} {what}"
