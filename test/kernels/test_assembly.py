"""Compiles the kernels for Hopper, which needs no GPU, and reads the machine code.

The compiler cannot share a process with the interpreter, so the test runs this file as a script.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path


def overwritten_operands(instructions):
    """Instructions in a loop that write a register while a wgmma may still be reading it."""
    found = []
    for end, (_, text) in enumerate(instructions):
        jump = re.match(r"BRA.*0x(\w+)", text)
        body = [line for address, line in instructions[:end] if jump and address >= int(jump[1], 16)]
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


def compile_everything():
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from mx_tensor import Format, Rounding, kernels
    from mx_tensor.backends import casts, folded
    from mx_tensor.kernels import many_rows, tiles

    class Hopper:
        get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))
        get_current_device = get_current_stream = staticmethod(lambda *_: 0)

    triton.runtime.driver.set_active(Hopper)
    reports = []

    def compile_only(launch, *tensors):
        cubin = Path(os.environ["TRITON_CACHE_DIR"], "kernel.cubin")
        compiled = launch.kernel.warmup(*tensors, grid=launch.grid, **launch.bound)
        cubin.write_bytes(compiled.asm["cubin"])
        sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)
        lines = [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/\s+(?:@\S+ )?(.*?) ?;", sass)]
        opcodes = sorted({text.split()[0] for _, text in lines})
        reports.append((launch.kernel.__name__, " ".join(opcodes), overwritten_operands(lines)))

    kernels.launch.Launch._through_triton = compile_only
    x = torch.zeros(128, 1024, dtype=torch.bfloat16)
    many_rows._plan = many_rows._plan.__wrapped__
    for fmt in (Format.mxfp4, Format.mxfp6_e2m3, Format.mxfp8_e4m3):
        data, scale = casts.empty_parts(x, fmt, 32)
        kernels.cast.quantize(x, data, scale, fmt, Rounding.RNE, 32)
        kernels.fused.linear(x[: fmt.bits - 3], data, scale, None, fmt, None, Rounding.RNE)
        for picked in tiles.CANDIDATES[fmt.bits]:
            many_rows.many_rows_tiles = lambda *_, picked=picked: picked
            kernels.fused.linear(x, data, scale, None, fmt, None, Rounding.RNE)
        if fmt.bits != 6:
            folded.linear(x, data, scale, None, fmt, 32, Format.mxfp8_e4m3, Rounding.RCEIL, fmt.bits == 4)
    return reports


def test_the_check_sees_a_race_across_the_end_of_a_loop():
    loop = ["LOP3.LUT R8, R1, R2", "HGMMA.64x16x16 R24, R8, gdesc[UR4], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x7"]
    assert overwritten_operands(list(enumerate([*loop, "BRA 0x0"]))) == [loop[0]]
    assert overwritten_operands(list(enumerate([*loop, "WARPGROUP.DEPBAR.LE gsb0, 0x0", "BRA 0x0"]))) == []


def test_machine_code(tmp_path, kernel_device):
    root = str(Path(__file__).parents[2])
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": root}
    reports = json.loads(subprocess.check_output([sys.executable, __file__], env=env))
    needs = {"_quantize": "LDG.E.128", "_few_rows": "HMMA", "_many_rows": "HGMMA", "_fp4_by_fp8": "QGMMA"}
    needs |= {"_fold_weights": "STG.E.128", "_fold_inputs": "LDG.E.128", "_repair": "HGMMA"}
    assert needs.keys() <= {name for name, *_ in reports}
    for name, opcodes, races in reports:
        assert races == [], name
        assert needs.get(name, "") in opcodes, name


if __name__ == "__main__":
    print(json.dumps(compile_everything()))
