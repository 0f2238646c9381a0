"""The kernels between a decoding step's matmuls, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from mx_tensor import kernels, to_mx
from mx_tensor.kernels.generation.arguments import Norm, Ring, Update
from mx_tensor.numerics.settings import Matmul, resolve

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def assert_near(got, want):
    assert got.shape == want.shape
    assert ((got.double() - want).norm(dim=-1) <= TOLERANCES[got.dtype] * want.norm(dim=-1)).all()


def rms_norm(x, norm):
    weight = norm.weight.double() + (norm.style == "one plus")
    return x / (x.square().mean(-1, keepdim=True) + norm.epsilon).sqrt() * weight


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("style", ["round first", "round last", "one plus"])
def test_adding_and_norming(kernel_device, dtype, style):
    residual, rows, shares, weights = (
        torch.randn(shape).to(kernel_device, dtype) for shape in [(3, 200), (6, 200), (3, 2), (2, 200)]
    )
    norm, rows_norm = Norm(weights[0], 0.1, style), Norm(weights[1], 0.3, style)
    mixed = (rows.double().view(3, 2, 200) * shares.double()[..., None]).sum(1)
    for update, added in [
        (None, 0),
        (Update(rows[:3]), rows[:3].double()),
        (Update(rows, shares, rows_norm), rms_norm(mixed, rows_norm)),
    ]:
        total, out = kernels.norm.add_norm(residual, update, norm)
        assert_near(total, residual.double() + added)
        assert_near(out, rms_norm(residual.double() + added, norm))


def test_a_norm_rounds_where_its_style_says(kernel_device):
    x, weight = (torch.randn(shape).to(kernel_device, torch.bfloat16) for shape in [(4, 256), (256,)])
    unit = x.double() / x.double().square().mean(-1, keepdim=True).sqrt()
    for style, want in [("round first", unit.bfloat16() * weight), ("round last", (unit * weight).bfloat16())]:
        # The two styles differ in about a quarter of the values.
        assert (kernels.norm.add_norm(x, None, Norm(weight, 0.0, style))[1] != want).float().mean() < 0.01


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_gates(kernel_device, dtype):
    x = (2 * torch.randn(2, 1200)).to(kernel_device, dtype)
    gate, up = x.double().chunk(2, 1)
    assert_near(kernels.gate.gate(x, "silu"), F.silu(gate) * up)
    assert_near(kernels.gate.gate(x, "gelu_tanh"), F.gelu(gate, approximate="tanh") * up)
    gate, up = x.double()[:, ::2].clamp(max=3), x.double()[:, 1::2].clamp(-3, 3)
    assert_near(kernels.gate.gate(x, "clamped", 1.702, 3), gate * torch.sigmoid(1.702 * gate) * (up + 1))
    x[0, 0] = x[1, 3] = math.nan
    assert kernels.gate.gate(x, "clamped", 1.702, 3).isnan().nonzero().tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("experts", [5, 128])
def test_routing(kernel_device, experts):
    logits = torch.randn(4, experts, device=kernel_device)
    top = logits.double().topk(3)
    for among_chosen, want in [
        (True, top.values.softmax(1)),
        (False, logits.double().softmax(1).gather(1, top.indices)),
    ]:
        chosen, weights = kernels.router.route(logits, 3, among_chosen)
        assert torch.equal(chosen, top.indices)
        assert_near(weights, want)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_routing_names_real_experts_whatever_the_logits(kernel_device):
    rows = [[1, 2, 2, 2, 0], [-math.inf] * 5, [0, 1, 2, math.nan, 3]]
    chosen, weights = kernels.router.route(torch.tensor(rows, device=kernel_device), 2, True)
    assert chosen.tolist() == [[1, 2], [0, 1], [3, 4]]
    assert weights[0].tolist() == [0.5, 0.5] and weights[1:].isnan().all()


def attention_case(length, window, width, group, dtype, extras, on_gpu=False):
    return pytest.param(length, window, width, group, dtype, extras, marks=[pytest.mark.gpu] * on_gpu)


@pytest.mark.parametrize(
    "length, window, width, group, dtype, extras",
    [
        attention_case(1, None, 16, 1, torch.float32, False),
        attention_case(200, None, 24, 3, torch.float32, True),
        attention_case(300, 140, 64, 8, torch.bfloat16, True),
        attention_case(70, 9, 32, 2, torch.float16, False),
        attention_case(5000, None, 128, 7, torch.bfloat16, False, on_gpu=True),
        attention_case(3000, 1024, 256, 2, torch.bfloat16, True, on_gpu=True),
        attention_case(700, None, 256, 32, torch.float32, True, on_gpu=True),
        attention_case(700, None, 128, 32, torch.float16, True, on_gpu=True),
    ],
)
def test_attention(kernel_device, monkeypatch, length, window, width, group, dtype, extras):
    def randn(*shape):
        return torch.randn(shape).to(kernel_device, dtype)

    if kernel_device == "cpu":
        monkeypatch.setattr(kernels.attention, "sm_count", lambda _: 8)
    batch, kv_heads, capacity = 2, 2, window or length + 5
    qkv, past = randn(batch, (group + 2) * kv_heads * width), randn(2, batch, kv_heads, length, width)
    angles = randn(batch, width // 2)
    cos, sin = angles.cos(), angles.sin()
    norms = tuple(Norm(randn(width), epsilon, "round first") for epsilon in (0.1, 0.2)) if extras else None
    sinks = 3 + randn(kv_heads * group) if extras else None
    mask = torch.ones(batch, length // 2 + 1, dtype=torch.bool, device=kernel_device)
    mask[1, : length // 2] = False
    held = past.new_full((2, batch, kv_heads, capacity, width), math.nan)
    kept = torch.arange(max(length - capacity, 0), length)
    held[:, :, :, kept % capacity] = past[:, :, :, kept]
    ring = Ring(length, held[0].data_ptr(), held[1].data_ptr(), capacity, capacity, mask.data_ptr(), mask.shape[1])
    ring = torch.tensor(ring, device=kernel_device)
    got = kernels.attention.attend(qkv, (cos, sin), ring, width, group, width**-0.5, norms, sinks, window)

    q, k, v = qkv.double().view(batch, -1, width).split([group * kv_heads, kv_heads, kv_heads], 1)
    q, k = (rms_norm(q, norms[0]), rms_norm(k, norms[1])) if extras else (q, k)
    turn = torch.complex(cos.double(), sin.double())[:, None]
    q, k = (torch.view_as_real(torch.complex(*t.chunk(2, -1)) * turn).mT.flatten(2) for t in (q, k))
    keys, values = (torch.cat([old.double(), new[:, :, None]], 2) for old, new in zip(past, (k, v), strict=True))
    scores = q.view(batch, kv_heads, group, width) @ keys.mT * width**-0.5
    scores[1, :, :, : length // 2] = scores[..., : max(length + 1 - capacity, 0)] = -math.inf
    total = scores.exp().sum(-1, keepdim=True) + (sinks.double().exp().view(kv_heads, group, 1) if extras else 0)
    assert_near(got, (scores.exp() / total @ values).flatten(1))
    assert_near(held[:, :, :, length % capacity], torch.stack([k, v]))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    "fmt, activation, dtype, n, k, spread",
    [
        ("mxfp4", None, torch.bfloat16, 5760, 2880, 0.02),
        ("mxfp4", None, torch.bfloat16, 100, 1001, 8),
        ("mxfp4", "mxfp8_e4m3", torch.bfloat16, 96, 64, 1),
        ("mxfp6_e2m3", None, torch.float16, 200, 96, 0.1),
        ("mxfp8_e4m3", None, torch.bfloat16, 1536, 2048, 0.02),
    ],
)
def test_each_row_meets_its_own_expert(fmt, activation, dtype, n, k, spread):
    weight = to_mx(spread * torch.randn(5, n, k, device="cuda", dtype=dtype), fmt)
    bias, chosen = torch.randn(5, n, device="cuda", dtype=dtype), torch.randint(5, (3, 2), device="cuda")
    matmul = Matmul(6, n, k, dtype, resolve(fmt, 32, activation, "floor", "auto"), True)
    for rows, added in [(3, bias), (6, None)]:
        x = torch.randn(rows, k, device="cuda", dtype=dtype)
        got = kernels.gemv_mma.gathered(x, weight._parts, added, chosen, matmul)
        x = to_mx(x, activation, rounding="floor").dequantize() if activation else x
        want = weight.dequantize().double()[chosen.flatten()] @ x.double().repeat_interleave(6 // rows, 0)[..., None]
        assert_near(got, want[..., 0] + (0 if added is None else bias[chosen.flatten()]))
