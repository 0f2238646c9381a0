"""Eager calls that are prepared once must do what a call through the dispatcher does."""

import contextlib
import copy
import weakref
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch
import torch.nn.functional as F
from layers import Dispatched, quantized
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from mx_tensor import Format, MXInferenceConfig, on_fallback, quantize_, to_mx
from mx_tensor.backends import linear
from mx_tensor.backends.common import casts
from mx_tensor.numerics.settings import resolve
from mx_tensor.tensor.ops import prepared


def layer_of(n, k, device, has_bias=True, **config):
    bias = torch.randn(n).bfloat16() if has_bias else None
    return quantized(torch.randn(n, k).bfloat16(), bias, device, **{"weight": "mxfp4"} | config)


def inputs(device, *shape):
    return torch.randn(shape).to(device, torch.bfloat16)


@pytest.mark.parametrize("batch", [(), (1,), (1, 1), (2, 8), (3, 8), (2, 3, 50)])
@pytest.mark.parametrize(
    ("k", "has_bias", "config"),
    [(1024, False, {}), (1024, True, {"activation": "mxfp8"}), (1000, True, {"weight": "mxfp6"}), (70, True, {})],
)
def test_every_call_gives_the_bits_of_the_dispatcher(batch, k, has_bias, config, device):
    """Two layers share what is prepared. The first call compiles, and later ones go by address."""
    layers = [layer_of(72, k, device, has_bias, **config) for _ in range(2)]
    for layer in layers * 2:
        x = inputs(device, *batch, k)
        got = prepared.prepared_linear(x, layer.weight, layer.bias)
        want = linear.linear(
            x.view(-1, k), layer.weight._parts, layer.bias, resolve(*layer.weight._spec.named_settings)
        )
        assert got.is_contiguous() and got._base is None
        oracle.assert_identical(got.cpu(), want.view(*batch, 72).cpu())


@pytest.mark.parametrize("m", [1, 16])
def test_misaligned_operands_after_aligned_ones(m, device):
    layer, x = layer_of(72, 512, device), inputs(device, m, 512)
    want = layer(x).cpu()

    def shifted(t):
        return t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t)

    weight, bias = layer.weight, layer.bias
    for operands in ((shifted(x), weight, bias), (x, weight._map(shifted), bias), (x, weight, shifted(bias))):
        oracle.assert_matmul(F.linear(*operands), want.double())


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("m", [1, 16, 24, 512])
def test_later_calls_go_by_address_on_the_current_stream(m, monkeypatch):
    layer, x = layer_of(1024, 1024, "cuda", backend="triton"), inputs("cuda", 1, m, 1024)
    want = layer(x)
    monkeypatch.setattr(linear, "linear", lambda *_: pytest.fail("it took the general way"))
    static, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = layer(static)
    static.copy_(x)
    graph.replay()
    assert torch.equal(got, want)
    with torch.inference_mode():
        assert torch.equal(got := layer(x), want) and got.is_inference()


@pytest.mark.gpu
def test_threads_do_not_share_temporary_memory():
    layer, batches = layer_of(1024, 1024, "cuda"), inputs("cuda", 400, 24, 1024)
    want = [layer(x) for x in batches]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, list(pool.map(layer, batches)), want))


def test_wrong_operands_are_refused_after_right_ones():
    layer, x = layer_of(8, 64, "cpu"), inputs("cpu", 2, 64)
    layer(x)
    for wrong, message in ((x.float(), "dtype"), (x[:, :32].clone(), "shapes cannot"), (x.to("meta"), "device")):
        with pytest.raises(RuntimeError, match=message):
            layer(wrong)
    with pytest.raises(RuntimeError, match="dtype"):
        F.linear(x, layer.weight, layer.bias.float())


def test_a_new_weight_is_used_and_routes_can_be_forgotten():
    layer, x = quantized(torch.ones(8, 64)), torch.ones(64)
    assert layer(x).tolist() == [64] * 8
    layer.weight.data = to_mx(torch.full((8, 64), 2.0), "mxfp4")
    assert layer(x).tolist() == [128] * 8
    linear.forget_routes()
    assert prepared._layer_for.cache_info().currsize == 0


@pytest.mark.parametrize("shape", [(70,), (5, 70), (2, 9, 70)])
def test_gradients_have_the_bits_of_the_dispatcher(shape, device):
    layer, x, grad = layer_of(40, 70, device), inputs(device, *shape), inputs(device, *shape[:-1], 40)
    leaves, results = (x.requires_grad_(), layer.bias.requires_grad_()), []
    for way in (Dispatched, contextlib.nullcontext, contextlib.nullcontext):
        with way():
            out = layer(x)
            results.append((out.grad_fn.name(), *torch.autograd.grad(out.relu_(), leaves, grad), out))
    for name, *got in results[1:]:
        assert name == "_FrozenLinearBackward" != results[0][0]
        assert all(map(torch.equal, got, results[0][1:]))


@pytest.mark.parametrize("watched", ["forward", "backward", "neither"])
def test_a_checkpoint_may_recompute_the_other_way(watched, device):
    """The weight is square, so a transposed one would pass unnoticed."""
    layer, x = layer_of(64, 64, device), inputs(device, 2, 3, 64).requires_grad_()
    [want] = torch.autograd.grad(layer(x), x, x)
    with Dispatched() if watched == "forward" else contextlib.nullcontext():
        out = checkpoint(layer, x, use_reentrant=False)
    with Dispatched() if watched == "backward" else contextlib.nullcontext():
        assert torch.equal(torch.autograd.grad(out, x, x)[0], want)


@pytest.mark.parametrize("pack", [torch.clone, torch.Tensor.contiguous, lambda t: t.dequantize(), torch.Tensor.cpu])
def test_a_hook_may_change_what_is_saved(pack, device):
    layer, x = layer_of(64, 64, device), inputs(device, 3, 64).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t.to(device)):
        out = layer(x)
    oracle.assert_matmul(torch.autograd.grad(out, x, x)[0], x.detach().cpu().double() @ layer.weight.cpu().double())


def test_second_derivatives():
    layer, x = quantized(torch.ones(8, 32)), torch.ones(2, 32, requires_grad=True)
    [first] = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].unique().tolist() == [2 * 8 * 32]


def test_backward_reports_its_fallback_and_shows_in_a_mode():
    out = quantized(torch.ones(8, 32))(torch.ones(2, 32, requires_grad=True)).sum()
    with on_fallback("raise"), pytest.raises(RuntimeError, match="has no packed form"):
        out.backward(retain_graph=True)
    with FlopCounterMode(display=False) as counter:
        out.backward()
    assert counter.get_total_flops() == 2 * 2 * 8 * 32


def test_a_layer_can_be_converted_while_its_graph_lives():
    layer, x = quantized(torch.ones(8, 32)), torch.ones(2, 32, requires_grad=True)
    layer.load_state_dict(layer.state_dict())
    out = layer(x)
    layer.half()
    out.sum().backward()
    assert (layer.weight.dtype, x.grad.unique().tolist()) == (torch.float16, [8])


def test_gradients_that_are_batched_zero_or_missing(device):
    class Cut(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    layer, x = layer_of(8, 32, device), inputs(device, 32).requires_grad_()
    assert torch.equal(torch.autograd.functional.jacobian(layer, x, vectorize=True), layer.weight.dequantize())
    assert torch.autograd.grad(layer(x).sgn().sum(), x)[0].tolist() == [0] * 32
    Cut.apply(layer(x)).sum().backward()
    assert x.grad is None


def test_backward_lets_go_of_the_weight():
    layer, x = quantized(torch.ones(8, 32)), torch.ones(32, requires_grad=True)
    loss, data = layer(x).sum(), weakref.ref(layer.weight._data)
    del layer
    loss.backward(retain_graph=True)
    loss.backward()
    assert data() is None and x.grad.unique().tolist() == [16]
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("then", [lambda layer: None, torch.nn.Module.half])
def test_a_write_is_noticed_by_the_graph_of_that_copy_alone(then):
    layer, x = quantized(torch.ones(8, 32)), torch.ones(32, requires_grad=True)
    first, twin = layer(x).sum(), copy.deepcopy(layer)
    second = twin(x).sum()
    twin.weight[0].zero_()
    then(twin)
    first.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        second.backward()


def test_compiled_autograd_follows_an_eager_forward():
    layer, x = quantized(torch.ones(8, 32)), torch.ones(32, requires_grad=True)
    loss = layer(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    assert x.grad.unique().tolist() == [8]


@pytest.mark.parametrize("shift", [0, 1])
def test_the_prepared_dequantize_kernel(shift, kernel_device, monkeypatch):
    monkeypatch.setattr(casts, "takes_kernel", lambda *_: True)
    data, scale = oracle.quantize(torch.randn(5, 96), "mxfp6_e2m3")
    moved = torch.empty(data.numel() + shift, dtype=torch.uint8, device=kernel_device)[shift:].view_as(data).copy_(data)
    dequantize = casts.prepare_dequantize(moved.device, (5, 70), Format.mxfp6_e2m3, 32, torch.float16)
    want = oracle.dequantize(data, scale, "mxfp6_e2m3", torch.float16)[:, :70]
    oracle.assert_identical(dequantize([moved.t(), scale.to(kernel_device).t()]).cpu(), want)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize(("fmt", "activation"), [("mxfp4", None), ("mxfp4", "mxfp8"), ("nvfp4", None)])
def test_later_calls_launch_by_address(fmt, activation, m, monkeypatch):
    layer = torch.nn.Linear(512, 256, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    quantize_(layer, MXInferenceConfig(weight=fmt, activation=activation, backend="triton"))
    want = layer(x := torch.randn(m, 512, device="cuda", dtype=torch.bfloat16))
    monkeypatch.setattr("mx_tensor.backends.linear.linear", lambda *_: pytest.fail("it took the long way"))
    oracle.assert_identical(layer(x), want)
