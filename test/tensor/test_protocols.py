"""An MXTensor under torch's modes, moves and autograd."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import oracle
import pytest
import torch
import torch.nn.functional as F
from layers import quantized
from torch._subclasses import FakeTensorMode

from mx_tensor import MXInferenceConfig, MXTensor, on_fallback, quantize_, to_mx


def saved_by(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return call(), saved


@pytest.mark.parametrize("autocast", [False, True])
def test_only_the_packed_weight_is_saved_for_backward(autocast, device):
    layer = quantized(torch.ones(32, 64), None, device, weight="mxfp4")
    x = torch.ones(2, 3, 64, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16, autocast):
        out, saved = saved_by(lambda: layer(x))
    assert [(type(t), t.data_ptr()) for t in saved] == [(MXTensor, layer.weight.data_ptr())]
    out.sum().backward()
    assert (out.dtype, x.grad.dtype) == (torch.bfloat16 if autocast else torch.float32, torch.float32)
    assert (out.unique().tolist(), x.grad.unique().tolist()) == ([64], [32])
    assert (layer.weight.format, layer.weight.dtype, layer.weight.grad) == ("mxfp4", torch.float32, None)


@pytest.mark.parametrize("autocast", [False, True])
def test_backward_notices_an_overwritten_weight(autocast):
    layer = quantized(torch.ones(32, 64))
    with torch.autocast("cpu", enabled=autocast):
        out = layer(torch.ones(64, requires_grad=True))
    layer.weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


@pytest.mark.parametrize(
    "matmul",
    [
        lambda x, w: F.linear(x[:, 1:], w),
        lambda x, w: w @ x.mT,
        lambda x, w: torch.bmm(x, w.view(2, 4, 70).mT),
        lambda x, w: x[..., :8] @ w,
        lambda x, w: x[..., 5:] @ w[:, 5:].T,
    ],
)
def test_gradients_for_strided_inputs_and_output_gradients(matmul, device):
    weight, x = to_mx(torch.randn(8, 70, device=device), "mxfp6"), torch.randn(2, 3, 70, device=device)
    out, want = matmul(x.requires_grad_(), weight), matmul(x.double(), weight.dequantize().double())
    for grad in (torch.randn_like(out.mT.contiguous()).mT, torch.randn_like(out[0]).expand_as(out)):
        got, expected = (torch.autograd.grad(y, x, grad.to(y.dtype), retain_graph=True)[0] for y in (out, want))
        oracle.assert_matmul(got, expected.double())


@pytest.mark.parametrize("rows", [5, 0])
def test_a_weight_that_asks_for_its_gradient_gets_it(rows, device):
    layer = quantized(torch.ones(16, 40), None, device).requires_grad_()
    x = torch.ones(rows, 40, device=device, requires_grad=True)
    out = layer(x)
    out.sum().backward()
    assert (out.tolist(), x.grad.tolist()) == ([[40] * 16] * rows, [[16] * 40] * rows)
    assert layer.weight.grad.tolist() == [[rows] * 40] * 16


def test_batched_products_stay_packed(device):
    weights = to_mx(torch.randn(2, 3, 8, 70, device=device), "mxfp4")
    x = torch.randn(2, 3, 5, 70, device=device)
    for matmul in (lambda w: x @ w.mT, lambda w: w @ x.mT, lambda w: x @ w[0].mT, lambda w: x[0, 0] @ w.mT):
        with on_fallback("raise"):
            oracle.assert_matmul(matmul(weights), matmul(weights.dequantize()).double())


@pytest.mark.parametrize("used_in", [torch.inference_mode, torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("quantized_in", [torch.inference_mode, torch.enable_grad])
def test_across_inference_mode(quantized_in, used_in):
    layer = torch.nn.Linear(40, 16, bias=False)
    torch.nn.init.ones_(layer.weight)
    with quantized_in():
        quantize_(layer, MXInferenceConfig())
    with used_in():
        x = torch.ones(2, 3, 40, requires_grad=used_in is torch.enable_grad)
        assert layer(x).eq(40).all()
        assert (x @ layer.weight[3:].T).eq(40).all()
        with torch.autocast("cpu"):
            assert layer(x).eq(40).all()


def test_meta_and_fake_tensors():
    layer = quantized(torch.ones(16, 40), torch.ones(16), weight="mxfp6")
    meta = copy.deepcopy(layer).to("meta")
    assert meta.weight.qdata.is_meta and meta.weight.scale.is_meta
    assert meta(torch.ones(3, 40, device="meta")).shape == (3, 16)
    with FakeTensorMode() as mode:
        for weight in (mode.from_tensor(layer.weight), to_mx(torch.ones(16, 40))):
            assert F.linear(torch.ones(3, 40), torch.cat([weight, weight[4:]])).shape == (3, 28)
            assert (weight[:, 3:] + 1).shape == (16, 37)


def test_assigning_data(device):
    weight = quantized(torch.ones(4, 64), weight="mxfp4", activation="mxfp8").weight
    weight.data = weight.data.to(device)
    assert {weight.device.type, weight.qdata.device.type, weight.scale.device.type} == {device}
    weight.data = torch.full((2, 40), 5.5, device=device).half()
    assert (weight.tolist(), weight.dtype) == ([[6] * 40] * 2, torch.float16)
    assert "activation=mxfp8" in repr(weight)
    weight.data = to_mx(torch.zeros(1, 32), "mxfp6")
    assert (weight.format, weight.tolist()) == ("mxfp6_e2m3", [[0] * 32])

    plain = torch.nn.Parameter(torch.ones(1, 32))
    for target, source in ((plain, weight), (weight, torch.empty(0))):
        with pytest.raises(RuntimeError, match=r"\.data|set_data"):
            target.data = source
    assert plain.sum() == 32


def test_aliasing_is_truthful():
    t = to_mx(torch.ones(4, 64))
    assert t.data_ptr() == t.t().data_ptr() == t.qdata.data_ptr() == t[1].data_ptr() - 64 == t[:, 3:].data_ptr() - 3
    assert t.clone().data_ptr() != t.data_ptr()
    assert t.is_set_to(t.detach()) and not t.is_set_to(t.clone()) and not t.is_set_to(t[:2])
    assert t[1:]._base is t and t.contiguous() is t and t.to("cpu") is t


def test_copies_are_independent_and_shared_memory_is_shared():
    t = to_mx(torch.ones(4, 64))
    copies = [copy.deepcopy(t), pickle.loads(pickle.dumps(t)), t.clone(), t.half(), torch.cat([t])]
    assert not t.is_shared()
    as_in_another_process = pickle.loads(ForkingPickler.dumps(t.share_memory_()))
    assert t.is_shared()
    as_in_another_process.fill_(2)
    assert [other.unique().tolist() for other in (t, *copies)] == [[2], *[[1]] * 5]


def test_a_deep_copy_keeps_aliasing_and_attributes():
    t = to_mx(torch.ones(2, 64))
    t.label = "mine"
    base, row, expanded = copy.deepcopy([t, t[1], t[0].expand(3, 64)])
    base.zero_()
    assert (row.sum(), expanded.sum(), t.sum(), base.label) == (0, 0, 128, "mine")
    assert expanded.stride(0) == expanded.qdata.stride(0) == 0


def test_a_nested_input():
    layer, pieces = quantized(torch.ones(3, 40), torch.ones(3), activation="mxfp8"), [torch.ones(n, 40) for n in (2, 5)]
    assert [out.tolist() for out in layer(torch.nested.nested_tensor(pieces)).unbind()] == [
        [[41] * 3] * n for n in (2, 5)
    ]


@pytest.mark.gpu
def test_pinning_and_moves_that_do_not_block():
    t = to_mx(torch.randn(64, 100), "mxfp6", axis=0)
    pinned = t.pin_memory()
    assert not t.is_pinned()
    assert pinned.is_pinned() and pinned.qdata.is_pinned() and pinned.scale.is_pinned()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        moved = pinned.to("cuda", non_blocking=True)
        back = moved.to("cpu", non_blocking=True)
    moved.record_stream(torch.cuda.current_stream())
    stream.synchronize()
    assert moved.qdata.is_cuda and moved.scale.is_cuda
    for other in (pinned, moved, back, t[:, 3:][None].expand(2, -1, -1).clone().pin_memory()[0]):
        assert torch.equal(other.cpu()[:, -97:], t[:, 3:])
