"""Our own fp8 matmul for Hopper, which folds an fp4 or e4m3 weight in registers."""

import functools

from ...kernels.common.heuristics import FP8_TILE, ceil_div, program_count
from ...numerics.formats import Format
from ...numerics.settings import Matmul
from ..common.hardware import Hardware
from . import costs, rowwise
from .backend import Backend, Call, why_not_on_tensor_cores

_STEP_MICROSECONDS = {Format.mxfp4: 0.81, Format.mxfp8_e4m3: 0.92}


class TritonFP8(Backend):
    name = "triton_fp8"
    is_tuned = True

    def why_not(self, matmul: Matmul, hardware: Hardware) -> str | None:
        if not hardware.architecture.wgmma:
            return why_not_on_tensor_cores(matmul) or "our fp8 kernel needs Hopper's wgmma instructions"
        if reason := rowwise.why_not(matmul, hardware.architecture):
            return reason
        if hardware.interpreted:
            return "Triton's interpreter cannot run this kernel"
        fmt, block_size = matmul.settings.weight, matmul.settings.block_size
        if fmt not in _STEP_MICROSECONDS or block_size != 32 or matmul.n % 8:
            return (
                "our fp8 kernel takes mxfp4 or mxfp8_e4m3 weights in blocks of 32, with a multiple of 8 output features"
            )
        if fmt.bits == 8 and matmul.k % 32:
            # The padding of a short block may hold NaN.
            return "with mxfp8 weights, our fp8 kernel takes a multiple of 32 input features"
        return None

    def cost(self, matmul: Matmul, hardware: Hardware) -> float:
        m, n, k, inputs, *_ = costs.terms_of(matmul, hardware)
        waves = ceil_div(program_count(FP8_TILE, m, n), hardware.sm_count)
        step = _STEP_MICROSECONDS[matmul.settings.weight]
        return 1.85 + 0.48 * inputs + waves * (3.78 + step * ceil_div(k, FP8_TILE.k))

    def reason(self, matmul: Matmul, hardware: Hardware) -> str:
        return "with this many rows, it is cheapest to fold the weight in registers, for the fp8 tensor cores"

    def prepare(self, matmul: Matmul, hardware: Hardware) -> Call:
        # For rows of a single block, the survey compiles to add.s16x2, which the assembler gets wrong.
        return functools.partial(rowwise.linear, matmul=matmul, keep_packed=matmul.k > 32)
