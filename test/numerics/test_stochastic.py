import numpy as np
import oracle
import pytest
import torch
from expecttest import assert_expected_inline

from mx_tensor import Format, Rounding, kernels, to_mx
from mx_tensor.numerics import tiled


@pytest.mark.parametrize("fmt", oracle.FORMATS)
def test_each_element_goes_to_a_neighbour_with_the_odds_that_keep_its_mean(fmt, device):
    row, draws = torch.randn(64) * 2 ** (-8 * torch.rand(64)), 8000
    got = to_mx(row.expand(draws, -1).to(device), fmt, stochastic=True).dequantize().cpu().double()
    scale = 2.0 ** (oracle.quantize(row, fmt, "rceil")[1].double() - 127).repeat_interleave(32)
    grid, elements = np.unique(oracle.code_values(fmt)), (row / scale).numpy()
    below = torch.from_numpy(grid[np.searchsorted(grid, elements, "right") - 1]) * scale
    above = torch.from_numpy(grid[np.searchsorted(grid, elements, "left")]) * scale
    assert ((got == below) | (got == above)).all()
    deviation = ((row - below) * (above - row) / draws).sqrt()
    assert ((got.mean(0) - row).abs() <= 4.5 * deviation).all()


def test_neighbours_and_successive_calls_are_independent(device):
    x = torch.tensor([6.0] + [0.25] * 31, device=device).repeat(512, 8)
    first, second = (to_mx(x, "mxfp4", stochastic=True).dequantize().view(512, 8, 32)[..., 1:] for _ in range(2))
    for a, b in [(first, second), (first[1:], first[:-1]), (first[..., 1:], first[..., :-1])]:
        assert (a == b).float().mean().item() == pytest.approx(0.5, abs=0.01)


def test_exact_and_special_values_are_as_without_it(device):
    x = to_mx(torch.randn(40, 70), "mxfp4").dequantize()
    x[0, 0], x[1, 40], x[2], x[3] = float("nan"), float("inf"), -0.0, 2.0**-127
    got = to_mx(x.to(device), "mxfp4", stochastic=True).dequantize()
    oracle.assert_identical(got, oracle.round_trip(x, "mxfp4", "rceil"))


def test_the_seed_decides_eager_and_compiled(device):
    def twice(x):
        return torch.stack([to_mx(x, "mxfp4", axis=0, stochastic=True).dequantize() for _ in range(2)])

    x = torch.randn(70, 9, device=device)
    for run in (twice, torch.compile(twice, fullgraph=True, backend="inductor" if x.is_cuda else "aot_eager")):
        results = []
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            results.append(run(x))
        assert torch.equal(results[0], results[1])
        assert not torch.equal(results[0], results[2]) and not torch.equal(*results[0])


@pytest.mark.parametrize("fmt", list(map(Format, oracle.FORMATS)))
def test_the_kernel_gives_the_bits_of_plain_torch(fmt, kernel_device, monkeypatch):
    monkeypatch.setattr(tiled, "_CPU_TILE_ELEMENTS", 1000)
    x, seed = torch.randn(2, 35, 135) * 2 ** (-20 * torch.rand(135)), torch.tensor([0x3EDC_BA98_F654_3210])
    x[0, 0, 0], x[0, 1], x[0, 2] = float("nan"), -0.0, x[0, 2] * 2.0**-125
    for dense, rounding in ((x.bfloat16(), Rounding.RCEIL), (x.mT, Rounding.FLOOR)):
        parts = kernels.quantize.quantize(dense.to(kernel_device), fmt, rounding, 32, seed.to(kernel_device))
        for got, want in zip(parts, tiled.quantize(dense.flatten(0, 1), fmt, rounding, 32, seed), strict=True):
            assert torch.equal(got.cpu().flatten(0, 1), want)


def test_a_seed_in_place_of_the_switch_is_refused():
    with pytest.raises(TypeError) as error:
        to_mx(torch.ones(32), stochastic=42)
    assert_expected_inline(
        str(error.value), """stochastic must be True or False, not 42; to set the seed, use torch.manual_seed"""
    )
