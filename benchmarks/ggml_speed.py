"""One token times a 4096 x 4096 MXFP4 weight on a CPU: ours, and llama.cpp's, which rounds the token to int8 first.

Build ggml for this CPU, from llama.cpp's source or the copy in llama-cpp-python's, and give the libraries' folder:

    cmake -S llama.cpp -B build -DGGML_NATIVE=ON && cmake --build build --target ggml-cpu
    python benchmarks/ggml_speed.py build/bin
"""

import argparse
import ctypes
import functools
import itertools
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from cpu_speed import WIDTH, in_turn
from timing import best_seconds

from mx_tensor import MXTensor, as_bytes, to_mx

COPIES, F32, MXFP4 = 16, 0, 39


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def ggml_blocks(weight: MXTensor) -> torch.Tensor:
    """The scale, and then 16 bytes that pair each element with the 16th after it."""
    codes = torch.stack([weight.qdata & 15, weight.qdata >> 4], -1).view(-1, 2, 16)
    return torch.cat([as_bytes(weight.scale).view(-1, 1), codes[:, 0] | codes[:, 1] << 4], 1)


def ggml_matmuls(ggml: Any, x: torch.Tensor, weight: MXTensor, threads: int, repacks: bool) -> Callable[[], object]:
    def call(name: str, *arguments: Any) -> c_void_p:
        function = getattr(ggml, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def upload(target: c_void_p, source: torch.Tensor) -> None:
        call("backend_tensor_set", target, c_void_p(source.data_ptr()), c_size_t(0), c_size_t(source.nbytes))

    backend, width = call("backend_cpu_init"), c_int64(WIDTH)
    of_weights, of_rest = (call("init", InitParams(1 << 24, None, True)) for _ in range(2))
    weights = [call("new_tensor_2d", of_weights, MXFP4, width, width) for _ in range(COPIES)]
    token, graph = call("new_tensor_2d", of_rest, F32, width, c_int64(1)), call("new_graph", of_rest)
    outputs = [call("mul_mat", of_rest, each, token) for each in weights]
    for output in outputs:
        call("build_forward_expand", graph, output)
    buffer_type = call("backend_cpu_buffer_type")
    if repacks:
        address = call(
            "backend_reg_get_proc_address", call("backend_cpu_reg"), c_char_p(b"ggml_backend_dev_get_extra_bufts")
        )
        # It is the last of the list. On a Xeon, AMX's comes first, which does not take MXFP4.
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value)(None)
        buffer_type = c_void_p(list(itertools.takewhile(bool, extras))[-1])
    call("backend_alloc_ctx_tensors_from_buft", of_weights, buffer_type)
    call("backend_alloc_ctx_tensors", of_rest, backend)
    for each in weights:
        upload(each, ggml_blocks(weight))
    upload(token, x)
    call("backend_cpu_set_n_threads", backend, c_int(threads))
    (compute := functools.partial(call, "backend_graph_compute", backend, graph))()
    got, want = torch.empty_like(x), x @ weight.dequantize().T
    call("backend_tensor_get", outputs[0], c_void_p(got.data_ptr()), c_size_t(0), c_size_t(got.nbytes))
    if not (error := (got - want).norm() / want.norm()) < 0.02:
        raise RuntimeError(f"ggml's result is off by {error:.0%}, so its interface has changed")
    return compute


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds libggml-cpu.so")
    ggml = ctypes.CDLL(str(parser.parse_args().folder.resolve() / "libggml-cpu.so"))
    x, weight = torch.randn(1, WIDTH), to_mx(torch.randn(WIDTH, WIDTH), "mxfp4")
    ours = functools.partial(in_turn, x, [weight.clone() for _ in range(COPIES)])
    print("| threads | ours, ms | ggml | ggml, with the weight repacked |")
    for threads in (1, 2):
        torch.set_num_threads(threads)
        times = best_seconds([ours, *(ggml_matmuls(ggml, x, weight, threads, each) for each in (False, True))], 30)
        print(f"| {threads} |", *(f"{seconds / COPIES * 1e3:.2f} |" for seconds in times))
