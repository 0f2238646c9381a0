"""The cpu backend as a layer reaches it: routes, threads, bad operands, and a library that is missing."""

import ctypes
import itertools
import os

import oracle
import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from nvfp4_layers import as_activations
from oracle import assert_identical

from mx_tensor import Format, Rounding, explain_route, to_mx
from mx_tensor.backends import linear
from mx_tensor.backends.common.hardware import hardware_of
from mx_tensor.cli.info import describe_hardware
from mx_tensor.kernels.cpu import calls, library, tables
from mx_tensor.numerics import tiled
from mx_tensor.torch_internals import grouped_mm

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(bool(why := library.library().missing_because), reason=str(why))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("m", [1, 5, 300])
@pytest.mark.parametrize("fmt", ["mxfp4", "nvfp4", "mxfp8"])
def test_the_bits_do_not_depend_on_the_number_of_threads(fmt, m, threads):
    weight, x, results = to_mx(torch.randn(1001, 700), fmt), torch.randn(m, 700), []
    assert explain_route(x, weight).backend == "cpu"
    for count in (1, 2, 7):
        threads(count)
        results.append(F.linear(x, weight))
    oracle.assert_matmul(results[0], x.double() @ weight.dequantize(torch.float64).T)
    assert all(torch.equal(results[0], other) for other in results[1:])


def test_flushing_subnormals_changes_no_bit(threads):
    def results():
        tables.tables.cache_clear()
        calls._kernel.cache_clear()
        linear.forget_routes()
        return F.linear(x, weight), to_mx(extremes, "mxint8").dequantize()

    threads(2)
    x, weight = torch.randn(9, 64) * 2.0**-130, to_mx(torch.randn(500, 64), "mxfp4")
    extremes = torch.tensor([[2.0**127], [2.0**-130], [0.0]])
    want = results()
    try:
        if not torch.set_flush_denormal(True):
            pytest.skip("this CPU cannot flush")
        got = results()
        assert not x.mul(0.5).view(torch.int32).bitwise_and(0x7FFFFFFF).any(), "the caller's mode is left as it was"
    finally:
        torch.set_flush_denormal(False)
    assert all(map(torch.equal, got, want)) and torch.equal(got[1], extremes)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_the_work_goes_to_as_many_threads_as_torch_has_and_to_no_new_ones(threads, monkeypatch):
    def run(work, argument, count, flags):
        teams.append(count)
        parallel(work, argument, count, flags)

    signature, loaded, teams = (
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_uint] * 2),
        library.library(),
        [],
    )
    weight, parallel, spy = to_mx(torch.randn(512, 512), "mxfp4"), signature(loaded.parallel), signature(run)
    monkeypatch.setattr(library, "library", lambda: loaded._replace(parallel=ctypes.cast(spy, ctypes.c_void_p).value))
    threads(3)
    torch.ones(1 << 20).add_(1)
    before = set(os.listdir("/proc/self/task"))
    F.linear(torch.ones(1, 512), weight)
    assert teams == [3] and set(os.listdir("/proc/self/task")) <= before


def test_any_strides_and_batch_shapes():
    weight, bias = to_mx(torch.randn(40, 128), "mxfp6")[::2, 32:], torch.randn(40)[::2]
    for x in (
        torch.randn(2, 3, 96),
        torch.randn(96, 5).T,
        torch.randn(96).expand(11, 96),
        torch.randn(96),
        torch.randn(4, 96, dtype=torch.complex64).conj().imag,
    ):
        oracle.assert_matmul(F.linear(x, weight, bias), x.double() @ weight.dequantize(torch.float64).T + bias)


def test_a_zero_that_is_not_stored():
    weight, bias = to_mx(torch.randn(4, 64), "mxfp4"), torch.randn(4)
    assert torch.equal(F.linear(torch._efficientzerotensor(3, 64), weight, bias), bias.expand(3, 4))


def test_each_expert_takes_the_kernel():
    stack, x = as_activations(to_mx(torch.randn(3, 20, 70), "mxfp4"), None, "cpu"), torch.randn(14, 70)
    values = stack.dequantize(torch.float64)
    got = grouped_mm(x, stack.mT, torch.tensor([2, 2, 14], dtype=torch.int32))
    oracle.assert_matmul(got, torch.cat([x[:2].double() @ values[0].T, x[2:].double() @ values[2].T]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_cast_of_every_pattern_is_that_of_plain_torch(dtype):
    x = oracle.every_pattern(dtype)
    for fmt, rounding in [*itertools.product(map(Format, oracle.FORMATS), Rounding), (Format.nvfp4, Rounding.RNE)]:
        own = -1 / tiled.row_scales(x, fmt) if fmt.has_tensor_scale else None
        settings = fmt, rounding, fmt.scale_type.block_size
        assert all(map(torch.equal, calls.quantize(x, *settings, own), tiled.quantize(x, *settings, None, own)))


@pytest.mark.parametrize("fmt", [Format.mxfp6_e2m3, Format.nvfp4])
def test_dequantize_may_leave_whole_blocks_out(fmt):
    weight = to_mx(torch.randn(4, 128), fmt)
    assert_identical(calls.dequantize(weight._parts, fmt, 40, torch.float32), weight.dequantize()[:, :40])


def test_operands_that_do_not_fit_never_reach_the_kernel(monkeypatch):
    """As a graph that calls the op itself could give them."""
    data, scale, tensor_scale = to_mx(torch.randn(8, 64), "nvfp4")._parts
    x, freed, shrunk, messages = torch.ones(2, 64), data.clone(), data.repeat(2, 1)[8:], []
    shrunk.untyped_storage().resize_(500)
    freed.untyped_storage().resize_(0)
    monkeypatch.setattr(library, "run", lambda *_: pytest.fail("an address was passed"))
    for *operands, floats in [
        (torch.ones(2, 128), data, scale, None, tensor_scale),
        (x, data, scale[:4], None, tensor_scale),
        (x, data, scale.float(), None, tensor_scale),
        (x, data, scale, torch.ones(7), tensor_scale),
        (x, data, scale, torch.ones(8).half(), tensor_scale),
        (x, data, scale, None, None),
        (x, freed, scale, None, tensor_scale),
        (x, shrunk, scale, None, tensor_scale),
    ]:
        with pytest.raises(RuntimeError) as error:
            torch.ops.mx_tensor.linear(*operands, "nvfp4", 16, None, "rne", "auto", floats)
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
qdata must be torch.uint8 of shape (8, 64) on the CPU, not torch.uint8 of shape (8, 32) on cpu
the scales must be torch.uint8 of shape (8, 4) on the CPU, not torch.uint8 of shape (4, 4) on cpu
the scales must be torch.uint8 of shape (8, 4) on the CPU, not torch.float32 of shape (8, 4) on cpu
the bias must be torch.float32 of shape (8,) on the CPU, not torch.float32 of shape (7,) on cpu
the bias must be torch.float32 of shape (8,) on the CPU, not torch.float16 of shape (8,) on cpu
the tensor scale must be torch.float32 of shape (8, 1) on the CPU, not None
qdata has no memory, as after FSDP2 has freed it; call the module that was sharded
qdata needs 512 bytes, but its storage was resized to 500; load it again""",
    )


@pytest.fixture
def reload(monkeypatch):
    def forget():
        library.library.cache_clear()
        hardware_of.cache_clear()
        linear.forget_routes()

    yield forget
    monkeypatch.undo()
    forget()


def test_without_the_kernels_plain_torch_serves_and_says_why(monkeypatch, reload):
    dense, x, reasons = torch.randn(8, 64), torch.randn(2, 64), []
    want = to_mx(dense, "mxfp4").dequantize()
    lacking = "avx2" if library.library().instruction_set == "neon" else "neon"
    for change in (
        lambda: monkeypatch.setenv(library.SETTING, "none"),
        lambda: monkeypatch.setenv(library.SETTING, lacking),
        lambda: monkeypatch.setattr(library, "INTERFACE_VERSION", 0),
    ):
        change()
        reload()
        assert_identical((weight := to_mx(dense, "mxfp4")).dequantize(), want)
        oracle.assert_matmul(F.linear(x, weight), x.double() @ want.double().T)
        route = explain_route(x, weight)
        assert str(route) in describe_hardware(hardware_of(CPU))
        reasons.append(str(route).replace(lacking, "OTHER"))
    assert_expected_inline(
        "\n".join(reasons),
        """\
torch: MX_TENSOR_CPU turns the CPU kernels off
torch: this CPU has no OTHER, which MX_TENSOR_CPU asks for
torch: the CPU kernels were built from another version; \
with gcc or clang present, repeat the pip install with --force-reinstall --no-deps --no-cache-dir""",
    )
    monkeypatch.setenv(library.SETTING, "sse")
    reload()
    with pytest.raises(ValueError, match="use one of avx512, avx2, neon or none"):
        to_mx(dense)
