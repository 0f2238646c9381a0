"""torch's fp8 and fp4 matmuls: block-scaled where the hardware is, and otherwise with a scale for each row."""

import functools

import torch

from ...numerics.formats import Format
from ...numerics.settings import Matmul
from ..common.hardware import Hardware
from . import block_scaled, costs, rowwise
from .backend import Backend, Call

# Both spend launches on casting the input, and have tiles of 128 rows.
_FEWEST_BLOCK_SCALED_ROWS = 17
_FEWEST_ROWWISE_ROWS = 1024


class ScaledMM(Backend):
    name = "scaled_mm"
    is_tuned = True

    def why_not(self, matmul: Matmul, hardware: Hardware) -> str | None:
        architecture, fmt = hardware.architecture, matmul.settings.weight
        if not architecture.block_scaled:
            return rowwise.why_not(matmul, architecture)
        if reason := block_scaled.why_not(matmul, architecture):
            return reason
        if matmul.settings.activation is not fmt or fmt not in architecture.torch_block_scaled:
            pairs = " and ".join(f"{known} x {known}" for known in architecture.torch_block_scaled)
            return f"on {architecture.name}, torch's block-scaled matmul takes only {pairs}"
        if fmt is Format.mxfp4 and matmul.dtype != torch.bfloat16 and not architecture.is_amd:
            return "torch's mxfp4 matmul gives only bfloat16"  # whatever it is asked for
        if matmul.has_bias and (architecture.is_amd or fmt is Format.mxfp4):
            # ROCm refuses one, and CUDA's fp4 matmul ignores it. Adding it afterwards would round twice.
            return f"on {architecture.name}, torch's {fmt} matmul takes no bias"
        n_multiple, k_multiple = (32, 128) if architecture.is_amd else (16, 32)
        if matmul.n % n_multiple or matmul.k % k_multiple:
            return f"torch's block-scaled matmul takes multiples of {n_multiple} output and {k_multiple} input features"
        return None

    def cost(self, matmul: Matmul, hardware: Hardware) -> float:
        if hardware.architecture.block_scaled:
            return costs.VENDOR_BLOCK_SCALED if matmul.m >= _FEWEST_BLOCK_SCALED_ROWS else costs.LAST_RESORT
        if not costs.is_timed(hardware):
            return costs.ROWWISE if matmul.m >= _FEWEST_ROWWISE_ROWS else costs.LAST_RESORT
        _, _, k, inputs, weight_pass, work, waves = costs.terms_of(matmul, hardware)
        # One warp folds a whole row, so long rows take long however few they are.
        folding = 0.55 * inputs + (0.27 + 0.03 * matmul.settings.weight.bits) * weight_pass + 0.3 * k / 1024
        return 2.49 + folding + 0.59 * work + waves * (1.75 + 2.12 * k / 1024)

    def reason(self, matmul: Matmul, hardware: Hardware) -> str:
        if hardware.architecture.block_scaled:
            return block_scaled.REASON
        return "with this many rows, fp8 tensor cores repay folding the scales into e4m3"

    def prepare(self, matmul: Matmul, hardware: Hardware) -> Call:
        if not hardware.architecture.block_scaled:
            return functools.partial(rowwise.linear, matmul=matmul, is_ours=False)
        multiply = functools.partial(block_scaled.torch_matmul, is_amd=hardware.architecture.is_amd)
        return functools.partial(block_scaled.linear, settings=matmul.settings, multiply=multiply)
