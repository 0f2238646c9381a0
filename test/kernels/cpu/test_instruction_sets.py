"""The C kernels of each instruction set against the oracle: as installed, under AddressSanitizer, and under qemu."""

import contextlib
import itertools
import platform
import shutil
import struct
import subprocess
from pathlib import Path

import oracle
import pytest
import torch
from nvfp4_layers import exact, with_uneven_rows
from oracle import assert_identical

from mx_tensor import Format, Rounding, to_mx
from mx_tensor.kernels.cpu import calls, library
from mx_tensor.numerics.parts import Parts
from mx_tensor.numerics.settings import Matmul, Settings

SOURCES = Path(__file__).parents[3] / "mx_tensor/kernels/cpu/c"
DTYPES, NVFP4 = [torch.float32, torch.bfloat16, torch.float16], Format.nvfp4


def linear(x, parts, bias, fmt, block_size):
    matmul = Matmul(len(x), len(parts[0]), x.shape[1], x.dtype, Settings(Format(fmt), block_size))
    return calls.prepare_linear(matmul, (len(x),))(x, parts, bias)


def ragged_matmuls():
    generator = torch.Generator().manual_seed(0)
    shapes = [
        (1, 1, 1),
        (1, 245, 70),
        (2, 7, 513),
        (3, 13, 16),
        (7, 50, 300),
        (9, 100, 33),
        (40, 25, 600),
        (270, 5, 47),
    ]
    for turn, (fmt, (m, n, k)) in enumerate(itertools.product(Format, shapes)):
        dtype, block_size = DTYPES[turn % 3], 16 if fmt is NVFP4 else (32, 16, 64, 32, 128)[turn % 5]
        x, dense, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in ((m, k), (n, k), (n,)))
        if fmt is NVFP4:
            values = exact(weight := with_uneven_rows(n, k, dtype=dtype))
        else:
            weight, values = (
                to_mx(dense, fmt, block_size=block_size),
                oracle.round_trip(dense, fmt, "floor", block_size),
            )
        bias = bias if turn % 2 else None
        want = x.double() @ values.double().T + (0 if bias is None else bias.double())
        got = linear(x, weight._parts, bias, fmt, block_size)
        torch.testing.assert_close(got.double(), want, rtol=torch.finfo(dtype).eps, atol=1e-4)


def every_code_at_every_scale():
    for fmt, dtype in itertools.product(oracle.FORMATS, DTYPES):
        data, scale = oracle.every_code_and_scale(fmt)
        got = calls.dequantize(Parts(data, scale), Format(fmt), 256, dtype)
        assert_identical(got, oracle.dequantize(data, scale, fmt, dtype))
        # Without Inf and NaN, so that rows with ordinary scales stay on the fast path.
        data = data * torch.from_numpy(oracle.code_values(fmt)).isfinite() if oracle.bits_of(fmt) == 8 else data
        weight = oracle.dequantize(data, scale, fmt, dtype)
        for m in (1, 8, 20):
            # Halved, a weight that should have saturated shows.
            columns = (torch.arange(m) * 67 + 126) % 256
            got = linear(torch.eye(256, dtype=dtype)[columns] / 2, (data, scale), None, fmt, 32)
            want = (weight.T[columns].double() / 2).to(dtype)
            torch.testing.assert_close(got, want, rtol=0, atol=2.0**-133 * (dtype == torch.bfloat16), equal_nan=True)
    data, scale = oracle.every_code_and_scale("mxfp4")
    parts = Parts(data, scale.repeat(1, 2), torch.full((256, 1), 77.7))
    for dtype in DTYPES:
        assert_identical(calls.dequantize(parts, NVFP4, 256, dtype), oracle.nvfp4_dequantize(*parts, dtype))
    got = linear(torch.eye(256)[:16], Parts(*parts.blocks, torch.ones(256, 1)), None, NVFP4, 16)
    want = oracle.nvfp4_dequantize(*parts.blocks, 1, torch.float32).T[:16]
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def nan_and_inf():
    for fmt, m in itertools.product(("mxfp8_e4m3", "mxfp8_e5m2"), (3, 12)):
        x, (data, scale) = torch.randn(m, 300), oracle.quantize(torch.randn(7, 300), fmt)
        data[1, 5], data[2, 290], data[3, 7], data[4, 300:], scale[5, 9] = 0x7F, 0xFF, 0xFC, 0x7F, 255
        x[1, 0], x[2, 299] = torch.nan, torch.inf
        want = (x.double()[:, None] * oracle.dequantize(data, scale, fmt, length=300)).sum(2)
        assert want[0, 4].isfinite(), "the padding does not count"
        got = linear(x, (data, scale), None, fmt, 32)
        torch.testing.assert_close(got.double(), want, rtol=1e-4, atol=1e-3, equal_nan=True)


def casts():
    patterns = {dtype: oracle.every_pattern(dtype) for dtype in DTYPES[1:]}
    patterns[torch.float32] = patterns[torch.bfloat16].float() * (1 + torch.rand(1024) / 100)
    for turn, (fmt, dtype) in enumerate(itertools.product(Format, DTYPES)):
        rounding, size = list(Rounding)[turn % 4], 16 if fmt is NVFP4 else (32, 16, 32, 64, 128)[turn % 5]
        for x in (patterns[dtype][turn % 3 :: 29].contiguous(), torch.randn(531, 3).to(dtype).T):
            own = torch.tensor(oracle.nvfp4_tensor_scale(x, -1)).float() if fmt is NVFP4 else None
            want = oracle.quantize(x, fmt, rounding, size) if own is None else oracle.nvfp4_quantize(x, own)
            got = calls.quantize(x, fmt, rounding, size, own)
            assert torch.equal(got.scale, want[1]) and torch.equal(got.data, want[0]), (fmt, dtype)
            if own is None:
                values = oracle.dequantize(*want, fmt, dtype, x.shape[1])
            else:
                values = oracle.nvfp4_dequantize(*want, own, dtype, x.shape[1])
            assert_identical(calls.dequantize(Parts(*got, own), fmt, x.shape[1], dtype), values)


CHECKS = [ragged_matmuls, every_code_at_every_scale, nan_and_inf, casts]


@pytest.fixture
def use(monkeypatch, casts_in_plain_torch):
    """Gives a function that makes the kernels those of an instruction set, if this CPU has it."""

    def choose(name, is_emulated=False):
        monkeypatch.setenv(library.SETTING, name)
        chosen = library.Library(instruction_set=name) if is_emulated else load()
        if chosen.missing_because:
            assert "has no" in chosen.missing_because or not shutil.which("cc"), chosen.missing_because
            pytest.skip(chosen.missing_because)
        monkeypatch.setattr(library, "library", lambda: chosen)
        monkeypatch.setattr(calls, "_kernel", calls.Kernel)

    load = library.library.__wrapped__
    return choose


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", library.INSTRUCTION_SETS)
def test_as_installed(name, check, use):
    use(name)
    check()


def compiled(folder, compiler, *options):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    sources = [*SOURCES.glob("*.c"), Path(__file__).with_name("server.c")]
    subprocess.run(
        [compiler, "-ffp-contract=off", *options, "-I", SOURCES, *sources, "-o", folder / "server"], check=True
    )
    return folder / "server"


@contextlib.contextmanager
def served_by(monkeypatch, *command):
    def run(plan, *tensors):
        views = [memoryview(b"") if t is None else memoryview(t.view(-1).view(torch.uint8).numpy()) for t in tensors]
        views.insert(0, memoryview(bytearray(plan)))
        server.stdin.write(b"".join([struct.pack("8Q", *map(len, views)), *views]))
        server.stdin.flush()
        for view in filter(len, views):
            assert server.stdout.readinto(view) == len(view), "the server has stopped; see its stderr"

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        monkeypatch.setattr(library, "run", run)
        yield
    assert server.returncode == 0


def test_under_the_sanitizers(use, monkeypatch, tmp_path):
    """Each instruction set that this CPU has."""
    server = compiled(tmp_path, "cc", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    names = {"avx512": ["avx512", "avx2"], "avx2": ["avx2"], "neon": ["neon"]}.get(library.library().instruction_set)
    for name in names or pytest.skip(library.library().missing_because):
        use(name)
        with served_by(monkeypatch, server):
            for check in CHECKS:
                check()


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-aarch64"), reason="needs qemu-aarch64")
def test_neon_under_qemu(use, monkeypatch, tmp_path):
    server = compiled(
        tmp_path, "aarch64-linux-gnu-gcc", "-O3", "-fno-trapping-math", "-static", "-Wall", "-Wextra", "-Werror"
    )
    use("neon", is_emulated=True)
    with served_by(monkeypatch, "qemu-aarch64", server):
        for check in CHECKS:
            check()
