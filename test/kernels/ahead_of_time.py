"""Compiles kernels, which needs no GPU, and prints what came out as JSON.

Its argument is a part of Hopper's kernels, or an architecture, which "block-scaled" may follow for those matmuls alone.
This is a script, because the compiler cannot share a process with the interpreter.
"""

import functools
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from mx_tensor import Format, Rounding, kernels
from mx_tensor.backends import linear, ops, row_col, row_col_groups
from mx_tensor.backends.common import casts, nan
from mx_tensor.backends.common.architectures import architecture_named
from mx_tensor.backends.common.hardware import Hardware, triton_version
from mx_tensor.backends.routing import choose_route
from mx_tensor.kernels.common import heuristics
from mx_tensor.kernels.common.arguments import Operand
from mx_tensor.kernels.generation.arguments import Norm, Update
from mx_tensor.kernels.nvidia import gemm_sm90
from mx_tensor.numerics.parts import Parts, empty_parts
from mx_tensor.numerics.settings import Matmul, Settings

E4M3, E5M2, FP6, FP4 = Format.mxfp8_e4m3, Format.mxfp8_e5m2, Format.mxfp6_e2m3, Format.mxfp4
NVFP4 = Format.nvfp4
LARGE = os.environ.get("MX_TEST_LARGE") == "1"
# Rows, weight and activation. Between them they reach every route.
MATMULS = [(1, E5M2, None), (32, FP6, None), (64, E4M3, None), (2048, FP4, E4M3), (2048, NVFP4, NVFP4)]


def pretend_to_be(name):
    """Makes launches compile for `name`, and add a report to the list that this gives."""
    if name.startswith("gfx"):
        target = GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)
        torch.version.hip = "7.0"  # Launches ask torch which options the compiler takes.
    else:
        target = GPUTarget("cuda", int(name.removeprefix("sm_")), 32)

    class Driver:
        get_current_target = staticmethod(lambda: target)
        get_current_device = get_current_stream = staticmethod(lambda *_: 0)

    triton.runtime.driver.set_active(Driver)
    # It takes seconds to hash Triton's library, and the cache starts empty anyway.
    triton.runtime.cache.triton_key = str
    hardware, reports = Hardware(name=name, architecture=architecture_named(name), triton_version=triton_version()), []
    for module in (casts, linear, nan):
        module.hardware_of = lambda device: hardware

    def compile_only(launch, *tensors):
        reports.append(report(launch.kernel.warmup(*tensors, grid=launch.grid, **launch.options)))

    kernels.launch.Launch._through_triton = compile_only
    return reports


def report(compiled):
    asm = compiled.asm
    return {
        "kernel": compiled.name,
        "shared": compiled.metadata.shared,
        "ir": re.sub(r"loc\(.*\)", "", asm["ttgir"]),
        "assembly": asm["amdgcn" if "amdgcn" in asm else "ptx"],
        "sass": sass_of(asm["cubin"]) if compiled.metadata.target.arch == 90 else [],
    }


@functools.cache
def sass_of(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    return [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/\s+(?:@\S+ )?(.*?) ?;", sass)]


def dense(rows, length=1024, dtype=torch.bfloat16):
    return torch.empty(rows, length, dtype=dtype, device="meta")


def packed(x, fmt):
    tensor_scale = dense(len(x), 1, torch.float32) if fmt.has_tensor_scale else None
    return Parts(*empty_parts(x, fmt, fmt.scale_type.block_size), tensor_scale)


def settings_for(fmt, activation=None, backend="auto", hadamard=None):
    return Settings(fmt, fmt.scale_type.block_size, activation, Rounding.RCEIL, backend, hadamard)


def multiply(rows, weight, activation=None, backend="auto", shape=(4096, 1024)):
    linear.linear(dense(rows, shape[1]), packed(dense(*shape), weight), None, settings_for(weight, activation, backend))


def experts(rows, fmt=FP4, backward=False, activation=None, backend="auto"):
    parts, offsets = (
        packed(dense(4096), fmt).map(lambda part: part.view(32, 128, -1)),
        dense(1, 32, torch.int32)[0],
    )
    settings = settings_for(fmt, activation, backend)
    linear.grouped(dense(rows, 128 if backward else 1024), parts, offsets, 1024, settings, backward)


def train(rows=1024):
    """The casts and the repair around torch's matmul."""
    settings = "mxfp8_e4m3", "rceil", 32
    left, right = (
        row_col.Lines(*row_col._fold(dense(rows), None, *settings, True, columns)[:3]) for columns in (True, False)
    )
    out = dense(rows, rows)
    kernels.repair_lines.plan(out.device, out.dtype, False, rows, rows, 32, E4M3, 32)(*left, *right, None, out)


def plain_groups(dtype=torch.bfloat16):
    ends, x = dense(1, 8, torch.int32)[0], dense(1024, 256, dtype)
    kernels.grouped_dense.times_stack(x, dense(2048, 256, dtype).view(8, 256, 256), ends, dtype)
    kernels.grouped_dense.sum_over_groups(x, x, ends, 1, dtype)


def experts_training_on_hopper():
    """Both casts of a stack, that of its tokens, and the repair of each kind of matmul."""
    ends, stack = dense(1, 8, torch.int32)[0], dense(8 * 2880, 2880).view(8, 2880, 2880)
    cast = E4M3, Rounding.RCEIL, 32
    *parts, starts = ops.undispatched(row_col_groups.fold_groups)(dense(1000, 2880), ends, None, *cast, True, True)
    rows, columns = row_col.Lines(*parts[:3]), row_col.Lines(*parts[3:])
    kernels.group_cast.fold_stack_rows(stack, None, cast, rows, starts)
    kernels.group_cast.fold_stack_columns(stack, None, cast, columns, None)
    kernels.repair_groups.after_times_stack(rows, columns, ends, dense(1000, 2880), True)
    kernels.repair_groups.after_sum_over_groups(columns, columns, starts, stack)
    plain_groups()


def decoding_step(width=128):
    """With every optional part."""
    norm, head_norm = Norm(dense(1)[0], 1e-6, "one plus"), Norm(dense(1, width)[0], 1e-6, "round first")
    kernels.norm.add_norm(dense(1), Update(dense(2), dense(1, 2), norm), norm)
    kernels.gate.gate(dense(1), "clamped", 1.702, 7)
    kernels.router.route(dense(1, 32), 4, True)
    rotation, ring = (dense(1, width),) * 2, dense(1, 10, torch.int64)[0]
    kernels.attention.attend(dense(1, 12 * width), rotation, ring, width, 4, 0.1, (head_norm,) * 2, dense(1, 8)[0])


def packed_attention(formats, width, group, dtype=torch.bfloat16, in_a_step=False, tokens=4096):
    """With sinks and a mask."""
    qkv, sinks = dense(1, (group + 2) * width, dtype), dense(1, group, dtype)[0]
    if in_a_step:
        rotation, ring = (dense(1, width, dtype),) * 2, dense(1, 10, torch.int64)[0]
        return kernels.packed_attention.attend(formats, qkv, rotation, ring, width, group, 0.1, None, sinks, tokens)
    keys, values = (packed(dense(tokens, width)[None, None], fmt) for fmt in formats)
    operands = dense(group, width, dtype)[None, :, None], keys, values, dense(1, tokens, torch.bool)[None, None], sinks
    return kernels.sdpa.prepare(*operands, formats, 0.1)(*operands)


def attention_on_hopper():
    packed_attention((E4M3, FP4), 256, 4)
    packed_attention((FP6, E4M3), 96, 8, in_a_step=True)
    packed_attention((E4M3, E4M3), 128, 4, tokens=512)
    packed_attention((FP6, FP4), 64, 8, in_a_step=True, tokens=128)


def generation_on_hopper():
    decoding_step()
    for fmt in (FP4, NVFP4, FP6, E4M3) if LARGE else (FP4, NVFP4):
        parts = packed(dense(4096, 2880), fmt).map(lambda part: part.view(4, 1024, -1))
        matmul = Matmul(2, 1024, 2880, torch.bfloat16, settings_for(fmt), True)
        kernels.gemv_mma.gathered(dense(1, 2880), parts, dense(4), dense(1, 2, torch.int64), matmul)


def compile_what_routing_picks(architecture):
    casts.quantize(dense(128), E4M3, Rounding.RCEIL, 32)
    casts.quantize(dense(128), FP4, Rounding.RNE, 32, hadamard=32)
    nan.has_nan(dense(128), torch.bfloat16)
    for case in MATMULS:
        multiply(*case)
    if architecture.mma_sync and architecture.fp8 is None:
        multiply(1, FP6)  # There, fp8 does not reach the kernel for a GEMV.
    multiply(8, NVFP4)
    experts(4, NVFP4)
    experts(4)
    if LARGE or architecture.name == "gfx942":  # It has the least shared memory.
        plain_groups()
    decoding_step()
    if LARGE or architecture.name in ("sm_80", "gfx942"):
        packed_attention((E4M3, FP4), 64, 4, in_a_step=True)
    if architecture.torch_row_scaled:
        train()
    if architecture.block_scaled:
        multiply(2048, E5M2, E5M2)
    # In float16, with a bias and a short last block.
    parts, bias = empty_parts(dense(100, 1001), FP4, 32), dense(1, 100, torch.float16)[0]
    for rows, activation in [(16, None), (100, FP4)] if architecture.block_scaled else [(16, None)]:
        linear.linear(dense(rows, 1001, torch.float16), parts, bias, Settings(FP4, 32, activation, Rounding.RNE))


def compile_block_scaled_matmuls():
    """Each kind of instruction, and operands of two widths."""
    for weight, activation in [(E5M2, E5M2), (FP4, E4M3), (FP4, FP4), (NVFP4, NVFP4)]:
        # In float16, which torch's own fp4 matmul lacks.
        matmul = Matmul(2048, 4096, 1024, torch.float16, settings_for(weight, activation), False)
        if choose_route(matmul, linear.hardware_of(None)).backend == "dot_scaled":
            a, b = (
                Operand(*parts.blocks, fmt, parts.tensor_scale)
                for rows, fmt in ((matmul.m, activation), (matmul.n, weight))
                for parts in [packed(dense(rows), fmt)]
            )
            kernels.dot_scaled.multiply(a, b, None, matmul.k, matmul.dtype)


def gemv_on_hopper():
    """Each height of tile with each format, and with both counts of warps. Rows this long take several steps."""
    for turn, (fmt, rows) in enumerate(itertools.product((FP4, FP6, E4M3, NVFP4), (1, 3, 5))):
        for n in (2048, 6144) if LARGE else (6144 if turn % 2 else 2048,):
            multiply(rows, fmt, shape=(n, 4096))
    multiply(16, FP4, shape=(1024, 4096))


def gemm_on_hopper():
    gemm_sm90._plan = gemm_sm90._plan.__wrapped__
    for fmt in (FP4, FP6, E4M3, NVFP4):
        for picked in heuristics.CANDIDATES[fmt.bits]:
            gemm_sm90.gemm_tiles = lambda *_, picked=picked: picked._replace(split=2)
            multiply(128, fmt, None, "triton")
            if picked.pieces > 1:  # Their instruction is written out for each dtype.
                x = dense(128, dtype=torch.float16)
                linear.linear(x, packed(dense(4096), fmt), None, settings_for(fmt, backend="triton"))


def experts_on_hopper():
    """A tile is that of `gemm_sm90`, so the other formats get only the two forms of the kernel around it."""
    kernels.grouped_gemm_sm90._plan = kernels.grouped_gemm_sm90._plan.__wrapped__
    for fmt in (FP4, FP6, E4M3, NVFP4):
        every = list(heuristics.CANDIDATES[fmt.bits])
        for picked in every if fmt is FP4 or LARGE else (every[0], every[-2]):
            kernels.grouped_gemm_sm90.grouped_tiles = lambda *_, picked=picked: picked
            experts(128, fmt)
    for rows in (4, 16384):
        experts(rows, backward=True, backend="portable")
    experts(4, NVFP4, backward=True)
    experts(4, backward=True)


def fp8_on_hopper():
    """Each way of reading the weights, and each height of tile."""
    for fmt in (FP4, E4M3, FP6):
        experts(16384, fmt, activation=E4M3)
    tall = Matmul(8, 2**16, 96, torch.bfloat16, settings_for(FP4, E4M3))
    kernels.fold.plan(dense(1).device, tall, (96, 48, 3), True)(dense(8, 96), *packed(dense(8, 96), FP4).blocks)
    for fmt, height in itertools.product((FP4, E4M3), (128, 192, 256)) if LARGE else ((FP4, 256), (E4M3, 192)):
        kernels.gemm_fp8_sm90.fp8_tiles = lambda *_, height=height: heuristics.FP8_TILE._replace(m=height)
        multiply(height, fmt, E4M3, "triton_fp8")


def the_rest_on_hopper():
    """With the kernels that run there only when forced, since any of them could hold the race."""
    nan.has_nan(dense(128), torch.bfloat16)
    train()
    row_col._fold(dense(1, 70), None, "mxfp8_e4m3", "rceil", 32, True, False)
    multiply(128, FP4, E4M3, "dot_scaled")
    multiply(128, NVFP4, NVFP4, "dot_scaled")
    multiply(32, NVFP4, NVFP4, "portable")
    multiply(128, E4M3, E4M3, "scaled_mm")
    for rows, fmt in ((1, FP4), (32, FP6), (64, E4M3)):
        casts.quantize(dense(128), fmt, Rounding.RNE, 32)
        multiply(rows, fmt, None, "portable")
        multiply(rows, fmt, None, "dequantize")


def rotations_on_hopper():
    """The casts of the input alone: for a GEMV, in the order of wgmma's operands, and folded."""
    x, device = dense(256, 4096), torch.device("meta")
    kernels.activation_cast.cast(x[:1], FP4, Rounding.RNE, 32, hadamard=128)
    shapes = x.shape, x.shape, x.stride()
    kernels.activation_cast.plan(device, x.dtype, *shapes, FP4, Rounding.RNE, 32, 4, 64, hadamard=32)(x, None, x)
    matmul = Matmul(256, 256, 4096, x.dtype, settings_for(FP4, FP4, hadamard=32))
    kernels.fold.plan(device, matmul, (4096, 2048, 128), True)(x, *packed(x, FP4))


HOPPER = {
    "gemv": gemv_on_hopper,
    "gemm": gemm_on_hopper,
    "experts": experts_on_hopper,
    "fp8": fp8_on_hopper,
    "experts in training": experts_training_on_hopper,
    "generation": generation_on_hopper,
    "attention": attention_on_hopper,
    "rotations": rotations_on_hopper,
    "the rest": the_rest_on_hopper,
}

if __name__ == "__main__":
    name = sys.argv[1]
    reports = pretend_to_be("sm_90" if name in HOPPER else name)
    if name in HOPPER:
        HOPPER[name]()
    elif sys.argv[2:] == ["block-scaled"]:
        compile_block_scaled_matmuls()
    else:
        compile_what_routing_picks(architecture_named(name))
    print(json.dumps(reports))
