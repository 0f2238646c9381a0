"""Our own fp8 matmul for Hopper, which folds an fp4 or e4m3 weight in registers."""

import functools

from ...kernels.common import heuristics
from ...numerics.settings import Matmul
from ..common.hardware import Hardware
from . import costs, rowwise
from .backend import MOST_OFFSETS, Backend, Call, why_not_on_tensor_cores

# By the bits of a weight that is folded in registers: the mean rows of an expert from which this beats 16 bits.
_FEWEST_ROWS = {4: 56, 8: 96}
_FEWEST_ROWS_FOR_A_COPY = 192


class TritonFP8(Backend):
    name = "triton_fp8"
    is_tuned = True
    most_groups = most_equal_groups = MOST_OFFSETS

    def why_not(self, matmul: Matmul, hardware: Hardware) -> str | None:
        if not hardware.architecture.wgmma:
            return why_not_on_tensor_cores(matmul) or "our fp8 kernel needs Hopper's wgmma instructions"
        if reason := rowwise.why_not(matmul, hardware.architecture):
            return reason
        if hardware.interpreted:
            return "Triton's interpreter cannot run this kernel"
        return "our fp8 kernel takes a multiple of 8 output features" if matmul.n % 8 else None

    def cost(self, matmul: Matmul, hardware: Hardware) -> float:
        if not rowwise.folds_in_registers(matmul):
            return costs.LAST_RESORT  # torch's matmul is as fast on a folded copy.
        m, n, k, inputs, weight_pass, work, _ = costs.terms_of(matmul, hardware)
        problem = m, n, k, matmul.settings.weight.bits, hardware.sm_count
        multiply = heuristics.fp8_microseconds(heuristics.fp8_tiles(*problem), *problem)
        # In a long run it draws more power than cuBLAS, so the clock falls with the amount of work.
        return 5.7 + 0.69 * inputs + 0.053 * weight_pass + 0.5 * work + multiply

    def grouped_cost(self, matmul: Matmul, experts: int, hardware: Hardware) -> float:
        fewest = (
            _FEWEST_ROWS[matmul.settings.weight.bits] if rowwise.folds_in_registers(matmul) else _FEWEST_ROWS_FOR_A_COPY
        )
        return 0 if matmul.m >= fewest * experts else costs.LAST_RESORT

    def reason(self, matmul: Matmul, hardware: Hardware) -> str:
        return "with this many rows, it is cheapest to fold the weight in registers, for the fp8 tensor cores"

    def prepare(self, matmul: Matmul, hardware: Hardware) -> Call:
        return functools.partial(rowwise.linear, matmul=matmul, is_ours=True)

    def prepare_grouped(self, matmul: Matmul, hardware: Hardware, across_blocks: bool) -> Call:
        return functools.partial(rowwise.grouped, matmul=matmul)
