import pytest
import torch
from expecttest import assert_expected_inline

from mx_tensor import Format, fake_quantize, to_mx


def test_values_worked_out_on_paper_and_a_gradient_that_ignores_clipping():
    x = torch.tensor([7.0, 2.5, -0.3, 0.2], requires_grad=True)
    assert fake_quantize(x, "mxfp4", rounding="rceil").tolist() == [8, 2, 0, 0]
    y = fake_quantize(x, "mxfp4")
    assert type(y) is torch.Tensor and y.tolist() == [6, 2, -0.5, 0]
    y.mul_(torch.arange(4)).sum().backward()
    assert x.grad.tolist() == [0, 1, 2, 3]
    assert torch.func.grad(lambda x: fake_quantize(x, "mxfp4").square().sum())(x).tolist() == [12, 4, -1, 0]


@pytest.mark.parametrize("fmt", Format)
@pytest.mark.parametrize(("shape", "axis"), [((40,), 0), ((40, 3), 0), ((3, 40, 2), 1), ((40, 2, 3), 0), ((0, 8), 1)])
def test_it_has_the_values_of_to_mx(fmt, shape, axis, device):
    x = (torch.randn(shape) * torch.randn(shape).mul(3).exp()).to(device, torch.bfloat16).requires_grad_()
    y, grad = fake_quantize(x, fmt, axis=axis), torch.randn_like(x)
    assert y.dtype == x.dtype and torch.equal(y, to_mx(x, fmt, axis=axis).dequantize())
    assert torch.equal(torch.autograd.grad(y, x, grad)[0], grad)


def test_block_size_stochastic_rounding_and_inf_are_as_in_to_mx():
    x, options = torch.randn(4, 64), {"block_size": 16, "stochastic": True}
    x[0, 0] = torch.inf
    with torch.random.fork_rng([]):
        want = to_mx(x, "mxfp4", **options).dequantize()
    torch.testing.assert_close(fake_quantize(x, "mxfp4", **options), want, rtol=0, atol=0, equal_nan=True)


def test_it_compiles_whole(device):
    def both(x):
        return fake_quantize(x, "mxfp4", rounding="rceil", axis=0), fake_quantize(x, "nvfp4")

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    for rows in (40, 48):
        x = torch.randn(rows, 32, device=device, requires_grad=True)
        got, grad = compiled(x), torch.randn_like(x)
        assert all(map(torch.equal, got, both(x)))
        assert torch.equal(torch.autograd.grad(got, x, (grad, grad))[0], 2 * grad)


def test_errors_name_it():
    with pytest.raises(TypeError) as error:
        fake_quantize(torch.arange(4))
    assert_expected_inline(
        str(error.value),
        """the tensor given to fake_quantize must be torch.float32, bfloat16, float16 or float64, not torch.int64""",
    )
