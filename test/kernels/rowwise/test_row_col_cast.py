"""The kernels that cast for training, and the matmul of what they give, against the oracle."""

import oracle
import pytest
import torch

from mx_tensor.backends import row_col


def values_of(lines, fmt, shape):
    data, block_scale, scale = (part.cpu() for part in lines)
    stored = fmt if fmt == "mxfp8_e5m2" else "mxfp8_e4m3"
    folded = oracle.dequantize(data, torch.full_like(block_scale, 127), stored) * scale[:, None]
    values = torch.where(scale[:, None] == 0, oracle.dequantize(data, block_scale, stored), folded)
    assert not values[shape[0] :].any() and not values[: shape[0], shape[1] :].nan_to_num().any()
    return values[: shape[0], : shape[1]]


def fold(x, fmt="mxfp8_e4m3", rounding="rceil", block_size=32, seeds=None):
    parts = row_col.fold_both_ways(x, seeds, fmt, rounding, block_size, True, True)
    return parts[:3], parts[3:]


def spread(shape, binades):
    """Patches of 32 x 32 whose sizes differ by up to so many binades."""
    sizes = 2 ** (-binades * torch.rand(-(-shape[0] // 32), -(-shape[1] // 32)))
    return torch.randn(shape) * sizes.repeat_interleave(32, 0).repeat_interleave(32, 1)[: shape[0], : shape[1]]


@pytest.mark.parametrize(
    ("fmt", "rounding", "block_size", "shape", "dtype"),
    [
        ("mxfp8_e4m3", "rceil", 32, (256, 256), torch.bfloat16),
        ("mxfp8_e4m3", "floor", 16, (131, 150), torch.float16),
        ("mxfp8_e5m2", "rceil", 32, (150, 131), torch.bfloat16),
        ("mxfp6_e2m3", "rne", 128, (140, 260), torch.float32),
        ("mxfp6_e3m2", "ceil", 64, (140, 130), torch.bfloat16),
        ("mxfp4", "rne", 32, (131, 150), torch.bfloat16),
    ],
)
def test_a_line_is_folded_closely_or_kept_exactly(fmt, rounding, block_size, shape, dtype, kernel_device):
    x = spread(shape, 40 if fmt == "mxfp8_e5m2" else 12).to(dtype)
    x[3], x[:, 5], x[32:64, :32], x[7, 9], x[8, 70] = 0, 0, 0, float("nan"), float("inf")
    x[10] = torch.randn(shape[1]) * 2.0**-80
    for lines, dense in zip(fold(x.to(kernel_device), fmt, rounding, block_size), (x, x.T), strict=True):
        got, want = values_of(lines, fmt, dense.shape), oracle.round_trip(dense.double(), fmt, rounding, block_size)
        unfolded = lines[2][: len(dense)].cpu() == 0
        assert 1 < unfolded.sum() < len(dense) - 1
        torch.testing.assert_close(got[unfolded], want[unfolded], rtol=0, atol=0, equal_nan=True)
        for ours, theirs in zip(*(t[~unfolded].split(block_size, 1) for t in (got, want)), strict=True):
            assert ((ours - theirs).abs() <= 2**-8.8 * theirs.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("shape", [(37, 300), (3, 5000), (2, 16400)])
def test_one_direction_gives_what_both_give(shape, kernel_device):
    if shape[1] > 300 and kernel_device == "cpu":
        pytest.skip("slow under the interpreter")
    x, seeds = spread(shape, 14).to(kernel_device, torch.bfloat16), torch.tensor([1, 2], device=kernel_device)
    both = fold(x, seeds=seeds)
    for lines, dense, wanted in zip(both, (x, x.T), [(True, False), (False, True)], strict=True):
        alone = row_col.fold_both_ways(x, seeds, "mxfp8_e4m3", "rceil", 32, *wanted)
        assert torch.equal(alone[0], lines[0]) and torch.equal(alone[2], lines[2])
        assert torch.equal(*(values_of(parts, "mxfp8_e4m3", dense.shape) for parts in (alone, lines)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("columns", "block_size"), [(70, 32), (300, 128), (1000, 16), (33, 64), (4352, 32)])
def test_rows_of_any_size_in_memory_full_of_nan(columns, block_size, dtype):
    """In fp4, a scale from the wrong row shows, and folding is exact."""
    for rows in (1, 17, 74, 128, 129):
        x = (torch.randn(rows, columns) * 2.0 ** torch.randint(5, (rows, 1))).to(dtype)
        for fmt, tolerance in (("mxfp4", 0), ("mxfp8_e4m3", 1e-3))[: 2 if columns == 70 else 1]:
            torch.full((2**19,), 255, dtype=torch.uint8, device="cuda")
            alone = row_col.fold_both_ways(x.cuda(), None, fmt, "rceil", block_size, True, False)
            for lines, dense in zip((*fold(x.cuda(), fmt, "rceil", block_size), alone), (x, x.T, x), strict=True):
                want = oracle.round_trip(dense.double(), fmt, "rceil", block_size)
                torch.testing.assert_close(values_of(lines, fmt, dense.shape), want, rtol=0, atol=tolerance)


def test_ordinary_data_is_all_folded(kernel_device):
    x = spread((256, 256), 6).to(kernel_device, torch.bfloat16)
    x[:, 5], x[32:64] = 0, 0
    assert all(lines[2].all() for lines in fold(x))


@pytest.mark.parametrize("fmt", ["mxfp8_e4m3", "mxfp8_e5m2"])
@pytest.mark.parametrize("transposed", [False, True])
def test_products_with_lines_that_need_repair(fmt, transposed, kernel_device):
    m, n, k = (1100, 300, 1000) if kernel_device == "cuda" else (90, 40, 100)
    a, b, bias = torch.randn(m, k).half(), torch.randn(n, k), torch.randn(n).half()
    # Each large block meets zeros, so an output is wrong unless the small blocks count.
    a[:, :64] = b[:, :64] = 0
    a[torch.rand(m) < 0.8, 0], b[::7, 32] = 2**15, 2**30
    a[:, 64:] *= 2**-12
    b[:, 64:] *= 2**10
    weight = b.T.contiguous().T if transposed else b
    rows, _ = fold(a.to(kernel_device), fmt)
    settings = None, fmt, "mxfp8_e4m3", "rceil", 32
    got = row_col.folded_by_dense(rows, weight.to(kernel_device), m, a.dtype, bias.to(kernel_device), *settings)
    want = oracle.round_trip(a.double(), fmt, "rceil") @ oracle.round_trip(b.double(), "mxfp8_e4m3", "rceil").T + bias
    assert ((got.cpu() - want).abs() <= 2e-3 * want.abs().amax(1, keepdim=True)).all()


def test_nan_reaches_only_the_outputs_that_depend_on_it(kernel_device):
    a, b = (torch.ones(33, 96, device=kernel_device, dtype=torch.bfloat16) for _ in range(2))
    a[4, 50], b[32, 0] = float("nan"), float("inf")
    want = torch.full((33, 33), 96.0, dtype=torch.bfloat16)
    want[4] = want[:, 32] = float("nan")
    oracle.assert_identical(row_col.folded_by_folded(fold(a)[0], fold(b)[0], "mxfp8_e4m3", 33, 33, a.dtype), want)


@pytest.mark.parametrize("fmt", ["mxfp8_e4m3", "mxfp4"])
def test_folding_keeps_stochastic_rounding_unbiased(fmt, kernel_device):
    # In e4m3, the second block's small values are 0.3 of the last place that is left after folding.
    small = 0.3 * 2**-9 if fmt == "mxfp8_e4m3" else 0.3
    row = torch.tensor([448.0] * 32 + [1.5 if fmt == "mxfp8_e4m3" else 6.0] + [small] * 31)
    x, seeds = row.repeat(256, 1).to(kernel_device), torch.tensor([1, 2], device=kernel_device)
    for lines in (fold(x, fmt, seeds=seeds)[0], fold(x.T, fmt, seeds=seeds)[1]):
        assert lines[2].all()
        assert values_of(lines, fmt, x.shape)[:, 33:].mean().item() == pytest.approx(small, rel=0.06)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**19 + 128, 4096, device="cuda", dtype=torch.bfloat16)
    x[-128:] = torch.randn(128, 4096)
    (data, _, scale), (column_data, _, column_scale) = fold(x)
    rows = data[-128:].view(torch.float8_e4m3fn).float() * scale[-128:, None]
    columns = column_data[:, -128:].view(torch.float8_e4m3fn).float() * column_scale[:, None]
    for got, dense in ((rows, x[-128:]), (columns, x[-128:].T)):
        oracle.assert_matmul(got, oracle.round_trip(dense.double(), "mxfp8_e4m3", "rceil"))
