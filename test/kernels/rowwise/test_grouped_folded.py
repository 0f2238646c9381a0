"""The list of strips, and the grouped matmuls of folded operands that follow it."""

import itertools

import oracle
import pytest
import torch

from mx_tensor import Format, kernels
from mx_tensor.numerics.settings import Matmul, Settings

pytestmark = pytest.mark.hopper


def strips_of(offsets, m, device):
    """The first row, the end and the group of each, and the output."""
    matmul = Matmul(m, 8, 300, torch.bfloat16, Settings(Format.mxfp4))
    offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
    torch.full((m, 8), torch.nan, dtype=torch.bfloat16, device=device)  # What the output is made of.
    table, out = kernels.strips.plan(offsets.device, matmul, len(offsets), (8, 0), (True, False))(offsets, None)
    return table[2 + len(offsets) :].view(-1, kernels.strips.FIELDS.value)[: table[0], :3].tolist(), out


def test_strips_share_a_group_evenly(kernel_device):
    strips, out = strips_of([0, 530, 531, 531, 800], 1100, kernel_device)
    assert strips == [[0, 192, 1], [192, 384, 1], [384, 530, 1], [530, 531, 2], [531, 723, 4], [723, 800, 4]]
    assert out[800:].eq(0).all()
    assert strips_of([0, 0], 5, kernel_device)[0] == [[0, 0, 1]]
    assert strips_of([-3, 90, 20, 500], 100, kernel_device)[0] == [[0, 90, 1], [90, 100, 3]]


def lines(*shape):
    values = (torch.randn(shape, device="cuda") * 30).to(torch.float8_e4m3fn)
    return values.view(torch.uint8), values.cpu().double()


def scales(count):
    return 2.0 ** torch.randint(-3, 3, (count,), device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("b_is_columns", [False, True])
def test_times_stack(b_is_columns):
    ends, m, n, k = [0, 70, 70, 1100, 1290], 1300, 208, 352
    (a, x), (b, w), a_scale, b_scale = lines(m, k), lines(5, n, k), scales(m), scales(5 * n)
    b = torch.nn.functional.pad(b, (0, -k % 128)).transpose(0, 1).flatten(1) if b_is_columns else b.flatten(0, 1)
    offsets = torch.tensor(ends).int().cuda()
    got = kernels.grouped_folded.times_stack(a, a_scale, b, b_scale, offsets, m, n, torch.bfloat16, b_is_columns)
    x, w = x * a_scale.cpu()[:, None], w * b_scale.cpu().view(5, n, 1)
    parts = [x[start:end] @ w[e].T for e, (start, end) in enumerate(itertools.pairwise([0, *ends]))]
    oracle.assert_matmul(got, torch.cat([*parts, torch.zeros(m - ends[-1], n)]))


@pytest.mark.gpu
def test_sum_over_groups():
    starts, m, n = [0, 128, 1408, 1536, 1920], 336, 208
    (a, x), (b, w), a_scale, b_scale = lines(m, 2048), lines(n, 2048), scales(4 * m), scales(4 * n)
    on_device = torch.tensor(starts).int().cuda()
    got = kernels.grouped_folded.sum_over_groups(a, a_scale, b, b_scale, on_device, m, n, torch.bfloat16)
    sums = torch.stack([x[:, start:end] @ w[:, start:end].T for start, end in itertools.pairwise(starts)])
    oracle.assert_matmul(got, sums * a_scale.cpu().view(4, m, 1) * b_scale.cpu().view(4, 1, n))
