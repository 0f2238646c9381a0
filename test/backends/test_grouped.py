"""torch's grouped and batched matmuls on a stack of packed matrices, against the oracle."""

import itertools

import oracle
import pytest
import torch
from expecttest import assert_expected_inline

from mx_tensor import Format, MXInferenceConfig, MXTensor, on_fallback
from mx_tensor.backends import linear
from mx_tensor.numerics.parts import Parts
from mx_tensor.numerics.settings import Settings
from mx_tensor.workflow.weights import cast_weight


@pytest.fixture(params=["torch", "portable", pytest.param("triton", marks=[pytest.mark.gpu, pytest.mark.hopper])])
def route(request):
    """A backend and its device."""
    return request.param, "cpu" if request.param == "torch" else request.getfixturevalue("kernel_device")


def stack_of(dense, route, fmt="mxfp4", **fields):
    """[E, K, N] from [E, N, K], and its values in float64."""
    config = MXInferenceConfig(weight=fmt, rounding="rceil", backend=route[0], **fields)
    values = oracle.round_trip(dense.flatten(0, 1), config.weight, "rceil", config.block_size).view(dense.shape)
    return cast_weight(dense.to(route[1]), 2, config).mT, values.double().mT


def offsets_of(counts, device):
    return torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device=device)


def by_groups(x, values, counts):
    *parts, rest = x.detach().cpu().double().split([*counts, len(x) - sum(counts)])
    return torch.cat([*map(torch.mm, parts, values), rest.new_zeros(len(rest), values.shape[2])])


def check(counts, n, k, route, dtype=torch.bfloat16, spare=0, backward=True, **fields):
    stack, values = stack_of(torch.randn(len(counts), n, k).to(dtype) / 8, route, **fields)
    x, grad = (torch.randn(sum(counts) + spare, width).to(route[1], dtype) for width in (k, n))
    x[sum(counts) :] = grad[sum(counts) :] = torch.nan
    torch.full((len(x), max(n, k)), torch.nan, dtype=dtype, device=route[1])  # What the output is made of.
    with on_fallback("raise"):
        out = torch._grouped_mm(x.requires_grad_(backward), stack, offsets_of(counts, route[1]))
        seen = oracle.round_trip(x, fields["activation"], "rceil") if "activation" in fields else x
        oracle.assert_matmul(out, by_groups(seen, values, counts))
        if backward:
            oracle.assert_matmul(torch.autograd.grad(out, x, grad)[0], by_groups(grad, values.mT, counts))


@pytest.mark.parametrize("fmt", oracle.FORMATS)
def test_every_format_with_empty_experts_ragged_widths_and_spare_rows(fmt, route):
    check([0, 5, 0, 19, 1, 0], 45, 70, route, spare=3, fmt=fmt, backward=route[0] != "triton")


@pytest.mark.parametrize(
    "fields", [{"activation": "mxfp8_e4m3"}, {"dtype": torch.float16}, {"block_size": 128}], ids=str
)
def test_other_settings(fields, route):
    check([3, 9], 16, 160, (route[0].replace("triton", "auto"), route[1]), **fields)


def check_rotated(counts, route, **fields):
    dense = torch.randn(len(counts), 40, 128).bfloat16()
    stack, _ = stack_of(dense, route, hadamard=32, **fields)
    x, grad = (torch.randn(sum(counts) + 2, width).to(route[1], torch.bfloat16) for width in (128, 40))
    seen, values = oracle.butterflies(x, 32), oracle.round_trip(oracle.butterflies(dense, 32), stack.format, "rceil")
    seen = oracle.round_trip(seen, fields["activation"], "rceil") if "activation" in fields else seen
    with on_fallback("raise"):
        out = torch._grouped_mm(x.requires_grad_(), stack, offsets_of(counts, route[1]))
        (x_grad,) = torch.autograd.grad(out, x, grad)
    oracle.assert_matmul(out, by_groups(seen, values.double().mT, counts))
    oracle.assert_matmul(x_grad, oracle.rotate(by_groups(grad, values.double(), counts), 32))


@pytest.mark.parametrize("fields", [{}, {"activation": "mxfp8_e4m3"}], ids=str)
def test_a_rotated_stack(fields, route):
    check_rotated([5, 0, 19], route, **fields)


def test_float32_and_many_experts(device):
    check([2, 0, 3], 9, 33, ("auto", device), torch.float32)
    check([0] * 1024 + [2], 8, 32, ("auto", device))


@pytest.mark.gpu
@pytest.mark.parametrize("fmt", ["mxfp4", "mxfp6", "mxfp8"])
@pytest.mark.parametrize("mean", [1, 6, 16, 40, 90, 150, 300])
def test_every_tile(mean, fmt):
    counts = [0, *torch.randint(2 * mean + 1, (38,)).tolist(), 3 * mean]
    check(counts, 1000 if mean == 40 else 200, 608, ("auto", "cuda"), spare=2 * mean, fmt=fmt, backward=mean >= 90)


FP8 = "triton_fp8", "cuda"


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("fmt", "dtype"), [("mxfp4", torch.bfloat16), ("mxfp8", torch.bfloat16), ("mxfp6", torch.half)], ids=str
)
def test_fp8_tensor_cores_with_groups_of_every_height(fmt, dtype):
    uneven = [0, 1, 63, 64, 65, 0, 0, 128, 129, 192, 200, 256, 257, 530, 9000, 0]
    for counts, n, spare in ((uneven, 328, 70), ([*torch.randint(300, (130,)).tolist()], 136, 0)):
        check(counts, n, 608, FP8, dtype, spare, fmt=fmt, activation="mxfp8_e4m3")
    stack, values = stack_of(torch.randn(3, 328, 608).to(dtype), FP8, fmt, activation="mxfp8")
    x = torch.randn(3, 300, 608).to(dtype)
    seen = oracle.round_trip(x.flatten(0, 1), "mxfp8_e4m3", "rceil").view(x.shape)
    oracle.assert_matmul(torch.bmm(x.cuda(), stack), seen.double() @ values)
    assert not torch._grouped_mm(x[0].cuda(), stack, offsets_of([0, 0, 0], "cuda")).any()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("fmt", ["mxfp4", "mxfp8", "mxfp6"])
def test_a_rotated_stack_on_the_fp8_tensor_cores(fmt):
    check_rotated([70, 0, 800], FP8, fmt=fmt, activation="mxfp8_e4m3")


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("fmt", ["mxfp4", "mxfp8", "mxfp6"])
def test_rows_that_cannot_be_folded_are_repaired_in_their_own_group(fmt):
    """Each has a block so far over the others that folding would lose those, and which meets only zeros."""
    counts, dense, x = [70, 0, 1300, 5, 260], torch.randn(5, 328, 608).bfloat16(), torch.randn(1635, 608).bfloat16()
    dense[:, :, :64], x[:, :64] = 0, 0
    dense[0, 3, :32] = dense[2, ::3, :32] = dense[4, -1, :32] = x[69:1400:7, 32:64] = 2.0**22
    stack, values = stack_of(dense, FP8, fmt, activation="mxfp8")
    want = by_groups(oracle.round_trip(x, "mxfp8_e4m3", "rceil"), values, counts)
    got = torch._grouped_mm(x.cuda(), stack, offsets_of(counts, "cuda")).cpu()
    assert (got - want).abs().max() < 0.01 * want.abs().max()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("backend", ["auto", "triton_fp8"])
def test_offsets_that_mean_nothing_stay_inside_the_matrices(backend):
    stack, _ = stack_of(torch.ones(4, 328, 608).bfloat16(), (backend, "cuda"), activation="mxfp8")
    x = torch.ones(700, 608, dtype=torch.bfloat16, device="cuda")
    for ends in ([700, 0, 700, 0], [-5, 2**31 - 1, 3, 900]):
        assert torch._grouped_mm(x, stack, torch.tensor(ends).int().cuda()).shape == (700, 328)
    assert torch._grouped_mm(x, stack, offsets_of([175] * 4, "cuda")).eq(608).all()


@pytest.mark.gpu
@pytest.mark.subnormals
def test_the_input_gradient_reads_every_code_at_every_scale_as_dequantize_does():
    data, scale = oracle.every_code_and_scale("mxfp4")
    want = oracle.dequantize(data, scale, "mxfp4", torch.bfloat16)
    # Each row's NaN would reach every other row of its expert, so the last is an expert of its own.
    parts = Parts(*(torch.stack([part[:1].expand(256, -1), part]).cuda() for part in (data, scale)))
    parts.scale[0, :255], parts.data[0] = scale[:255].cuda(), data.cuda()
    x = torch.eye(256).bfloat16()[[*range(255), 0]].cuda()
    got = linear.grouped(x, parts, offsets_of([255, 1], "cuda"), want.shape[1], Settings(Format.mxfp4), True)
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)


def test_no_rows(route):
    stack, _ = stack_of(torch.ones(2, 8, 32).bfloat16(), route)
    for rows in (0, 3):
        x = torch.ones(rows, 32, dtype=torch.bfloat16, device=route[1])
        assert torch._grouped_mm(x, stack, offsets_of([0, 0], route[1])).tolist() == [[0] * 8] * rows


def test_nan_and_large_scales_stay_with_their_expert(route):
    dense, x = torch.ones(3, 8, 70).bfloat16(), torch.ones(6, 70).bfloat16()
    dense[1, 0, 0], dense[2], x[1, 69] = torch.nan, 2.0**20, torch.nan
    want = torch.tensor([70, torch.nan, 70, 70, 70 * 2**20, 70 * 2**20]).bfloat16()[:, None].repeat(1, 8)
    want[2:4, 0] = torch.nan
    got = torch._grouped_mm(x.to(route[1]), stack_of(dense, route)[0], offsets_of([2, 2, 2], route[1]))
    oracle.assert_identical(got, want)


def test_batched_and_transposed_forms(route):
    stack, values = stack_of(torch.randn(3, 45, 70).bfloat16(), route)
    x, offsets = torch.randn(3, 5, 70).bfloat16(), offsets_of([5, 5, 5], route[1])
    want, x = x.double() @ values, x.to(route[1])
    with on_fallback("raise"):
        for got in (x @ stack, torch._grouped_mm(x, stack), torch.bmm(stack.mT, x.mT).mT):
            oracle.assert_matmul(got, want)
        oracle.assert_matmul(torch._grouped_mm(stack.mT, x.flatten(0, 1).t(), offsets).t(), want.flatten(0, 1))
        oracle.assert_matmul(x[:2] @ stack[::2, :, 1:], x[:2].cpu().double() @ values[::2, :, 1:])


def test_a_cpu_decodes_only_the_experts_in_use(monkeypatch):
    stack, _ = stack_of(torch.randn(8, 16, 32), ("auto", "cpu"))
    used, original = [], linear.linear
    monkeypatch.setattr(linear, "linear", lambda x, parts, *rest: used.append(parts.data) or original(x, parts, *rest))
    torch._grouped_mm(torch.ones(3, 32), stack, offsets_of([0, 0, 1, 0, 0, 2, 0, 0], "cpu"))
    assert [data.data_ptr() for data in used] == [stack[expert].qdata.data_ptr() for expert in (2, 5)]


def test_compiled_for_any_routing(device):
    stack, values = stack_of(torch.randn(3, 45, 70).bfloat16(), ("auto", device))
    backend = "inductor" if device == "cuda" else "aot_eager"
    weight = torch.nn.Parameter(stack, requires_grad=False)
    run = torch.compile(
        lambda x, ends: torch._grouped_mm(x, weight, ends), fullgraph=True, dynamic=True, backend=backend
    )
    for counts in ([2, 0, 3], [0, 11, 1]):
        x, grad = (torch.randn(sum(counts), width).to(device, torch.bfloat16) for width in (70, 45))
        out = run(x.requires_grad_(), offsets_of(counts, device))
        oracle.assert_matmul(out, by_groups(x, values, counts))
        oracle.assert_matmul(torch.autograd.grad(out, x, grad)[0], by_groups(grad, values.mT, counts))


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_offsets():
    stack, values = stack_of(torch.randn(4, 64, 256).bfloat16(), ("auto", "cuda"))
    x, offsets = torch.randn(20, 256).to("cuda", torch.bfloat16), offsets_of([5] * 4, "cuda")
    torch._grouped_mm(x, stack, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = torch._grouped_mm(x, stack, offsets + 0)
    for counts in ([20, 0, 0, 0], [1, 1, 1, 17], [0, 3, 0, 4]):
        offsets.copy_(offsets_of(counts, "cuda"))
        graph.replay()
        oracle.assert_matmul(out, by_groups(x, values, counts))


def test_bad_operands():
    (stack, _), x, lines = stack_of(torch.ones(2, 8, 32), ("auto", "cpu")), torch.ones(3, 32), []
    assert isinstance(stack, MXTensor)
    ends = torch.tensor([1, 3], dtype=torch.int32)
    for rows, offsets in [
        (x, None),
        (x, ends.long()),
        (x, ends.flip(0)),
        (x, ends + 1),
        (x[:, 1:], ends),
        (x.half(), ends),
    ]:
        with pytest.raises((RuntimeError, ValueError)) as error:
            torch._grouped_mm(rows, stack, offsets)
        lines.append(str(error.value))
    assert_expected_inline(
        "\n".join(lines),
        """\
offs must be 2 values of torch.int32 on cpu, the end of each group, not None
offs must be 2 values of torch.int32 on cpu, the end of each group, not torch.int64 of shape (2,) on cpu
offs must be the running total of the groups' sizes, rising from 0 to at most 3 rows
offs must be the running total of the groups' sizes, rising from 0 to at most 3 rows
shapes cannot be multiplied: the MX operand sums over 32 values, and the other over 31
the MX operand has dtype torch.float32 and another torch.float16; convert one with .to(dtype)""",
    )
