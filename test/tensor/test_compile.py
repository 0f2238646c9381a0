import io

import oracle
import pytest
import torch
import torch.nn.functional as F
from layers import quantized
from torch import nn

from mx_tensor import (
    MXInferenceConfig,
    MXQATConfig,
    MXTensor,
    MXTrainingConfig,
    as_bytes,
    dequantize_,
    quantize_,
    to_mx,
)
from mx_tensor.backends import linear, ops


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.utils.counters.clear()
    torch.compiler.reset()


def small_model(device, activation=None):
    model = nn.Sequential(nn.Linear(72, 128), nn.ReLU(), nn.Linear(128, 16, bias=False)).to(device, torch.bfloat16)
    quantize_(model, MXInferenceConfig(weight="mxfp4", activation=activation))
    return model


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("activation", [None, "mxfp8"])
def test_one_graph_serves_every_batch_size(activation, mode, device):
    model = small_model(device, activation)
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (2, 3, 3, 3, 20, 20, 20, 400, 400, 400):
            x = torch.randn(batch, 2, 72, device=device).bfloat16()
            torch._dynamo.mark_dynamic(x, 0)
            assert torch.equal(compiled(x), model(x))
    assert device == "cpu" or not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_the_plain_route_keeps_nothing_in_a_graph_s_memory():
    layer = quantized(torch.ones(32, 64), weight="mxfp6_e3m2", backend="torch").cuda()
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        assert [compiled(torch.ones(2, 64, device="cuda") * i)[0, 0].item() for i in range(4)] == [0, 64, 128, 192]


def test_backward_and_dynamic_shapes(device):
    layer = quantized(torch.ones(32, 64), torch.zeros(32), device, weight="mxfp4")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (5, 9):
            x = torch.ones(batch, 64, device=device, requires_grad=True)
            compiled(x).sum().backward()
            assert x.grad.eq(32).all()


def test_casts_are_the_same_compiled(device):
    @torch.compile(fullgraph=True, dynamic=True)
    def cast(x):
        t = to_mx(x, "mxfp6", "rne", axis=0)
        return t, t.dequantize(), t.t()[1:].dequantize()

    x = torch.randn(70, 5, device=device)
    want = oracle.round_trip(x.T, "mxfp6_e2m3", "rne").T
    packed, values, sliced = cast(x)
    for got, expected in ((packed.dequantize(), want), (values, want), (sliced, want.T[1:])):
        oracle.assert_identical(got, expected)


@pytest.mark.parametrize("fmt", ["mxfp4", "mxfp8"])
def test_parts_are_the_same_compiled(fmt, device):
    def parts(x, given):
        made = to_mx(x, fmt)
        again = MXTensor.from_parts(made.qdata, made.scale, fmt, x.dtype, x.shape)
        raw = [part for t in (made, given, made.t()) for part in (t.qdata, t.scale)]
        return [*raw, *(as_bytes(part) ^ 1 for part in raw), again.dequantize()]

    compiled = torch.compile(parts, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for size in (1, 100):
            x = torch.randn(4, 70, device=device) * size
            for got, want in zip(compiled(x, to_mx(-x, fmt)), parts(x, to_mx(-x, fmt)), strict=True):
                assert got.dtype == want.dtype
                assert torch.equal(*(t.contiguous().view(torch.uint8) for t in (got, want)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("config", [MXInferenceConfig(), MXQATConfig(), MXTrainingConfig()])
def test_onnx_export_names_the_cure(config, dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    model, x = nn.Linear(64, 8).eval(), torch.ones(2, 64)
    quantize_(model, config)
    with pytest.raises(RuntimeError, match=r"call mx_tensor.dequantize_\(model\) first"):
        torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=dynamo)
    dequantize_(model)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=False)
    assert (tmp_path / "model.onnx").stat().st_size > model.weight.nbytes


def test_a_function_that_dynamo_gives_up_on_does_not_lead_it_into_the_routing():
    def function(x, weight):
        for _ in range(2):
            torch._dynamo.graph_break()
            out = F.linear(x + weight.shape[0] + weight.size(dim=1), weight)
        return out

    args = torch.randn(2, 64), to_mx(torch.randn(8, 64), "mxfp4")
    assert torch.equal(torch.compile(function, backend="aot_eager")(*args), function(*args))
    assert [reason for reason in torch._dynamo.utils.counters["graph_break"] if "graph_break()" not in reason] == []


def test_views_returned_from_a_graph():
    t = to_mx(torch.randn(8, 96), "mxfp4")
    for view in (lambda t: t.t(), lambda t: t[2:4, 32:]):
        compiled = torch.compile(view, fullgraph=True, dynamic=False, backend="aot_eager")
        assert torch.equal(compiled(t).dequantize(), view(t.dequantize()))
        assert torch.equal(compiled(t).qdata, view(t).qdata)
        with pytest.raises(RuntimeError, match="a clone of the slice"):
            compiled(t[1:])


def test_a_graph_is_not_reused_for_another_format(device):
    data, scale = (torch.full((1, n), byte, dtype=torch.uint8, device=device) for n, byte in ((32, 0x3C), (1, 127)))
    compiled = torch.compile(lambda x, w: F.linear(x, w), fullgraph=True)
    for fmt, value in (("mxfp8_e4m3", 1.5), ("mxfp8_e5m2", 1.0)):
        weight = MXTensor.from_parts(data, scale, fmt, torch.float32)
        assert compiled(torch.eye(1, 32, device=device), weight).item() == value


def test_the_disk_cache_tells_settings_apart(monkeypatch):
    calls, real = [], linear.linear
    monkeypatch.setattr(linear, "linear", lambda *args: calls.append(args[3][2::2]) or real(*args))
    settings = [(None, "auto"), ("mxfp4", "auto"), ("mxfp4", "torch")]
    for activation, backend in settings:
        torch.compiler.reset()
        layer = quantized(torch.ones(8, 64), activation=activation, backend=backend)
        torch.compile(layer, fullgraph=True)(torch.ones(2, 64))
    assert calls == settings


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, device):
    model = small_model(device, "mxfp8")
    example, x = (torch.randn(batch, 72, device=device).bfloat16() for batch in (4, 700))
    program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=strict)
    lowered = program.run_decompositions()
    assert "mx_tensor.linear" in lowered.graph_module.code
    file = io.BytesIO()
    torch.export.save(program, file)
    for variant in (program, lowered, torch.export.load(io.BytesIO(file.getvalue()))):
        assert torch.equal(variant.module()(x), model(x))
    x.requires_grad_()
    got, want = (torch.autograd.grad(module(x).sum(), x)[0] for module in (lowered.module(), model))
    oracle.assert_matmul(got, want.double())


def test_fake_kernels_agree_with_real_ones(device):
    x = torch.randn(5, 70, device=device).bfloat16()
    parts = ops.quantize(x, "mxfp6_e2m3", "rne", 32)
    for op, args in (
        (ops.quantize, (x.T, "mxfp4", "floor", 16)),
        (ops.dequantize, (*parts, "mxfp6_e2m3", 70, torch.float16)),
        (ops.has_nan, (parts[1], torch.float8_e8m0fnu)),
        (ops.linear, (x, *parts, None, "mxfp6_e2m3", 32, "mxfp4", "rne", "auto")),
    ):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
