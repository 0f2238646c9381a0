"""Compiles the kernels for each architecture, which needs no GPU, and reads what comes out."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mx_tensor.backends.common.architectures import KNOWN
from mx_tensor.backends.common.hardware import triton_version

MATMUL_KERNELS = {"_gemv_mma", "_gemm_sm90", "_gemm_fp8_sm90", "_portable", "_dot_scaled"}
MATMUL_KERNELS |= {"_repair", "_repair_lines", "_scale_fixup"}
MMA_16_BIT = r"mma\.sync\S*\.b?f16\.b?f16"
MFMA_16_BIT = r"v_mfma_f32\w*f16"
AMPERE = {"_gemv_mma": MMA_16_BIT, "_portable": MMA_16_BIT}
# The instruction in each matmul kernel that routing picks, and the KB of shared memory that a program may have.
EXPECTED = {
    "sm_80": (AMPERE, 99),  # the limit of sm_86, which gets the same tiles
    "sm_89": (AMPERE | {"_repair": MMA_16_BIT, "_repair_lines": MMA_16_BIT}, 99),
    "sm_100": (
        AMPERE
        | {
            "_dot_scaled": r"tcgen05\.mma\S*block_scale",
            "_scale_fixup": r"tcgen05\.mma\S*f16",
        },
        227,
    ),
    "sm_120": (AMPERE | {"_dot_scaled": r"mma\.sync\S*block_scale", "_scale_fixup": MMA_16_BIT}, 99),
    "gfx90a": ({"_portable": MFMA_16_BIT}, 64),
    "gfx942": ({"_portable": MFMA_16_BIT}, 64),
    "gfx950": ({"_portable": MFMA_16_BIT, "_dot_scaled": "v_mfma_scale", "_scale_fixup": MFMA_16_BIT}, 160),
    "gfx1201": ({"_portable": r"v_wmma_f32\w*f16"}, 64),
}
# These get the kernels of another, so only their block-scaled matmuls are compiled, unless MX_TEST_LARGE is set.
SIBLINGS = {"sm_103": "sm_100", "sm_121": "sm_120"}
# For each part of Hopper's kernels, an instruction in each kernel.
HOPPER = {
    "gemv": {"_gemv_mma": "HMMA"},
    "gemm": {"_activation_cast": "STG", "_gemm_sm90": "HGMMA", "_split_k_reduce": "FADD"},
    "experts": {"_activation_cast": "STG", "_grouped_gemm_sm90": "HGMMA", "_grouped_portable": "MMA"}
    | {"_deal_scales": "STG", "_grouped_across_sm90": "HGMMA"},
    "fp8": {"_list_strips": "STG.E.128", "_fold_weights": "STG.E.128", "_fold_inputs": "LDG.E.128"}
    | {"_gemm_fp8_sm90": "QGMMA", "_repair": "HGMMA"},
    "experts in training": {"_lay_out_groups": "STG", "_survey_groups": "LDG", "_cast_groups": "STG.E.128"}
    | {"_fold_rows_and_survey": "LDG.E.128", "_count_group_jobs": "LDG", "_repair_groups": "HGMMA"}
    | {"_times_dense_stack": "HGMMA", "_sum_over_dense_groups": "HGMMA"},
    "generation": {"_add_norm": "LDG.E.128", "_gate": "MUFU.EX2", "_route": "SHFL", "_gathered_gemv": "HMMA"}
    | {"_attend": "LDGSTS.E.BYPASS.128", "_join_splits": "LDG.E.128"},
    "attention": {"_append": "STG", "_attend_packed": "STG", "_attend_to_ring": "STG"},
    "rotations": {"_activation_cast": "SHFL", "_fold_inputs": "SHFL"},
    "the rest": {"_quantize": "LDG.E.128", "_dequantize": "STG.E.128", "_find_nan": "LDG.E.128"}
    | {"_fold_weights": "STG.E.128", "_fold_inputs": "LDG.E.128", "_repair": "HGMMA"}
    | {"_portable": "HMMA", "_split_k_reduce": "FADD", "_dot_scaled": "HGMMA", "_scale_fixup": "HGMMA"}
    | {"_survey": "LDG.E.128", "_row_col_cast": "STG.E.128", "_fold_held_rows": "F2FP.SATFINITE"}
    | {"_repair_lines": "HGMMA", "_row_scales": "LDG.E.128", "_activation_cast": "STG.E.128"},
}


def overwritten_operands(instructions):
    """Instructions in a loop that write a register while a wgmma may still be reading it."""
    found = []
    for end, (_, text) in enumerate(instructions):
        if not (jump := re.match(r"BRA.*0x(\w+)", text)):
            continue
        body = [line for address, line in instructions[:end] if address >= int(jump[1], 16)]
        if any(line.startswith("EXIT") for line in body):
            continue  # a return from a wait that was moved out of line, not a loop
        in_flight, group = [], set()
        for line in body * 2:
            if "GMMA" in line:
                if operand := re.match(r"\S+ R\d+, R(\d+)", line):
                    group |= set(range(int(operand[1]), int(operand[1]) + 4))
                if "gsb0" in line:
                    in_flight, group = [*in_flight, group], set()
            elif line.startswith("WARPGROUP.DEPBAR"):
                allowed = int(line.split()[-1], 16)
                in_flight = in_flight[-allowed:] if allowed else []
            elif (written := re.match(r"(?!ST|LDGSTS)\S+ R(\d+)", line)) and int(written[1]) in group.union(*in_flight):
                found.append(line)
    return found


def is_serialized(instructions):
    """Where the assembler cannot follow the totals, it waits for each wgmma before it starts the next."""
    return all("gsb0" in text for _, text in instructions if "GMMA" in text)


def reduces_scattered_lanes(ir):
    """Triton 3.6 takes the lanes along a reduced axis for adjacent bits of the lane's number, and mixes rows if not."""
    lanes = {name: json.loads(bases) for name, bases in re.findall(r"(#\w+) = #ttg.linear<.*lane = (.*?), warp", ir)}
    reductions = re.findall(r'"tt.reduce".*?axis = (\d).*?\n\s*}\) : \(tensor<[^,]*, (.*?)\) ->', ir, re.DOTALL)
    for axis, layout in reductions:
        if bases := lanes.get(re.findall(r"#\w+", layout)[-1]):
            for sliced in reversed(re.findall(r"dim = (\d)", layout)):
                bases = [base[: int(sliced)] + base[int(sliced) + 1 :] for base in bases]
            if "0" in "".join("1" if base[int(axis)] else "0" for base in bases).strip("0"):
                return True
    return False


def compiled_for(architecture, cache, *only):
    here = Path(__file__).parent
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "PYTHONPATH": str(here.parents[1])}
    command = [sys.executable, here / "ahead_of_time.py", architecture, *only]
    reports = json.loads(subprocess.check_output(command, env=env))
    # The assembler that comes with Triton 3.6 can lose this instruction's constant.
    assert [report["kernel"] for report in reports if "add.s16x2" in report["assembly"]] == []
    assert [report["kernel"] for report in reports if reduces_scattered_lanes(report["ir"])] == []
    return reports


def test_the_check_sees_a_race_across_the_end_of_a_loop():
    loop = ["LOP3.LUT R8, R1, R2", "HGMMA.64x16x16 R24, R8, gdesc[UR4], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x7"]
    assert overwritten_operands(list(enumerate([*loop, "BRA 0x0"]))) == [loop[0]]
    assert overwritten_operands(list(enumerate([*loop, "WARPGROUP.DEPBAR.LE gsb0, 0x0", "BRA 0x0"]))) == []


def test_the_check_sees_a_reduction_over_scattered_lanes():
    ir = """#linear = #ttg.linear<{register = [], lane = [[0, 1], [1, 0], [2, 0]], warp = []}>
    %0 = "tt.reduce"(%x) <{axis = 1 : i32}> ({
    }) : (tensor<4x4xf32, #linear>) -> tensor<4xf32>"""
    assert not reduces_scattered_lanes(ir) and reduces_scattered_lanes(ir.replace("[2, 0]", "[0, 2]"))


def test_every_kernel_is_compiled_for_hopper():
    sources = "".join(path.read_text() for path in (Path(__file__).parents[2] / "mx_tensor/kernels").rglob("*.py"))
    kernels = set(re.findall(r"^def (_\w+)\(", sources, re.MULTILINE)) & set(re.findall(r"Launch\(\s*(\w+)", sources))
    assert "_gemm_sm90" in kernels and kernels <= set().union(*HOPPER.values())


@pytest.mark.parametrize("part", HOPPER)
def test_hopper_machine_code(part, tmp_path, kernel_device):
    reports, needs = compiled_for(part, tmp_path), HOPPER[part]
    assert needs.keys() == {report["kernel"] for report in reports}
    for report in reports:
        name, instruction = report["kernel"], needs[report["kernel"]]
        assert report["shared"] <= 227 * 1024, name
        assert overwritten_operands(report["sass"]) == [], name
        assert not (name.endswith("_sm90") and is_serialized(report["sass"])), name
        # R1 is the stack pointer. The assembler has named it in place of a conversion that it dropped.
        assert not any(re.match(r"F2FP.*\bR1\b", text) for _, text in report["sass"]), name
        if name in ("_attend_packed", "_attend_to_ring") and "tt.dot" in report["ir"]:
            # Packed words go from memory to the tensor cores with no load of single bytes from shared memory.
            # The exact way, which a single launch holds after its last matmul, may have some.
            used = [text.split()[0] for _, text in report["sass"]]
            fast = used[: len(used) - used[::-1].index("HMMA.16816.F32")]
            assert "LDGSTS.E.BYPASS.128" in fast and "LDS.U8" not in fast, name
        # A rotation stays in registers, and rounds two values at a time.
        is_slow = report["shared"] > 4096 or any(text.startswith(("STL", "F2F.")) for _, text in report["sass"])
        assert not (part == "rotations" and is_slow), name
        assert any(instruction in text for _, text in report["sass"]), name
        assert instruction == "MMA" or ("wgmma.mma_async" in report["assembly"]) == ("GMMA" in instruction), name


def has_dot_scaled(architecture):
    return triton_version() >= (KNOWN[architecture].dot_scaled_from or ())


@pytest.mark.parametrize("architecture", SIBLINGS)
def test_block_scaled_matmuls_of_siblings(architecture, tmp_path, kernel_device):
    reports = compiled_for(architecture, tmp_path, "block-scaled")
    instructions, shared_kb = EXPECTED[SIBLINGS[architecture]]
    kinds = ["mxf8f6f4", "mxf8f6f4", "mxf4", "mxf4nvf4"] if has_dot_scaled(architecture) else []
    for report, kind in zip(reports, kinds, strict=True):
        assert f"kind::{kind}" in re.search(instructions["_dot_scaled"], report["assembly"])[0]
        assert report["shared"] <= shared_kb * 1024


@pytest.mark.parametrize("architecture", [*EXPECTED, *(SIBLINGS if os.environ.get("MX_TEST_LARGE") == "1" else ())])
def test_other_architectures(architecture, tmp_path, kernel_device):
    like = SIBLINGS.get(architecture, architecture)
    reports, (instructions, shared_kb) = compiled_for(architecture, tmp_path), EXPECTED[like]
    if not has_dot_scaled(architecture):
        instructions = AMPERE
    assert {report["kernel"] for report in reports} & MATMUL_KERNELS == instructions.keys()
    assert any(
        "kind::mxf4nvf4.block_scale" in report["assembly"] and "f8E4M3FN" in report["ir"] for report in reports
    ) == (like in ("sm_100", "sm_120") and has_dot_scaled(architecture))
    for report in reports:
        name, ir = report["kernel"], report["ir"]
        assert re.search(instructions.get(name, ""), report["assembly"]), name
        assert report["shared"] <= shared_kb * 1024, name
        assert "FNUZ" not in ir, name
        if name in ("_quantize", "_activation_cast"):
            assert not re.search(r"cvt\S*m\dx2\.f16x2", report["assembly"]), "a cast rounds twice"
        if name == "_grouped_portable":
            assert re.search(instructions["_portable"], report["assembly"])
        if name.endswith("_portable") or (architecture.startswith("gfx") and name != "_dot_scaled"):
            assert "inline_asm" not in ir, name
            assert "f8E" not in ir, name
