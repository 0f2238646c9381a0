"""torch's attention over packed keys and values, by whichever way the device takes."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from attention_oracle import assert_attention, attention, values_of
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from mx_tensor import MXTensor, on_fallback, to_mx
from mx_tensor.backends.attention import pieces, routing
from mx_tensor.backends.common import casts
from mx_tensor.tensor.ops.attention import attention_with_sinks


def operands(device="cpu", positions=40, tokens=50, dtype=torch.float32, value_width=64, **options):
    q, k, v = torch.randn(3, 4, positions, 64), torch.randn(3, 2, tokens, 64), torch.randn(3, 2, tokens, value_width)
    return q.to(device, dtype), to_mx(k.to(device, dtype), "mxfp8", **options), to_mx(v.to(device, dtype), "mxfp4")


@pytest.fixture
def dequantized(monkeypatch):
    """The size of each piece."""
    sizes, dequantize = [], casts.dequantize
    monkeypatch.setattr(casts, "dequantize", lambda *args: sizes.append((t := dequantize(*args)).numel()) or t)
    return sizes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "causal", "flags", "added", "sinks", "causal sinks"])
def test_long_queries_dequantize_a_head_at_a_time(device, monkeypatch, dequantized, kind, dtype):
    monkeypatch.setattr(pieces, f"{'CPU' if device == 'cpu' else 'GPU'}_PIECE_BYTES", 6000)
    q, k, v = operands(device, dtype=dtype)
    options = {"scale": 0.1, "is_causal": "causal" in kind}
    if kind in ("flags", "sinks"):
        options["attn_mask"] = torch.rand(3, 1, 40, 50, device=device) < 0.7
    if kind == "added":
        options["attn_mask"] = torch.randn(4, 1, 50).to(q)
    if "sinks" in kind:
        options["sinks"] = torch.arange(4).to(q)
    with on_fallback("raise"):
        got = (attention_with_sinks if "sinks" in kind else F.scaled_dot_product_attention)(
            q, k, v, enable_gqa=True, **options
        )
    assert dequantized == [(40 if "causal" in kind else 50) * 64] * 12
    assert_attention(got, q, k, v, **options)


def test_what_no_kernel_reads_still_goes_in_pieces(device):
    q, k, v = operands(device, positions=1, value_width=40, block_size=16)
    with on_fallback("raise"):
        assert_attention(F.scaled_dot_product_attention(q, k, v, enable_gqa=True), q, k, v)
        assert_attention(F.scaled_dot_product_attention(q[0, 0], k[0, 0], v[0, 0]), q[0, 0], k[0, 0], v[0, 0])
        assert_attention(F.scaled_dot_product_attention(q, k[:1, :1], v[:1, :1]), q, k[:1, :1], v[:1, :1])
        k = to_mx(k, "nvfp4")
        got = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    torch.testing.assert_close(got.cpu(), attention(q, k.dequantize(), values_of(v)).float())


@pytest.mark.parametrize("sizes", [(64, None), (None, 16)])
def test_rotated_keys_and_values_are_rotated_back(device, monkeypatch, sizes):
    monkeypatch.setattr(routing, "takes_kernel", lambda _: True)
    q, dense = torch.randn(1, 2, 1, 64, device=device), torch.randn(2, 1, 2, 9, 64, device=device)
    k, v = (
        MXTensor.from_parts(t.qdata, t.scale, t.format, t.dtype, hadamard=size)
        for t, size in zip(map(to_mx, dense), sizes, strict=True)
    )
    want = attention(q, *(oracle.rotate(values_of(t), t.hadamard) if t.hadamard else values_of(t) for t in (k, v)))
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: F.scaled_dot_product_attention(*args), fullgraph=True, backend="aot_eager")
    with on_fallback("raise"):
        for attend in (F.scaled_dot_product_attention, compiled):
            torch.testing.assert_close(attend(q, k, v).cpu(), want.float())


@pytest.mark.parametrize("bias, diagonal", [(causal_upper_left, 0), (causal_lower_right, 47)])
def test_torchs_causal_biases_are_masks(device, bias, diagonal):
    q, k, v = operands(device, positions=3)
    seen = torch.arange(50) <= torch.arange(3)[:, None] + diagonal
    with on_fallback("raise"):
        got = F.scaled_dot_product_attention(q, k, v, bias(3, 50), enable_gqa=True)
    assert_attention(got, q, k, v, attn_mask=seen)
    got = F.scaled_dot_product_attention(q, k, v.dequantize(), attn_mask=bias(3, 50), enable_gqa=True)
    assert_attention(got, q, k, v, attn_mask=seen)
    with pytest.raises(ValueError, match="is_causal"):
        F.scaled_dot_product_attention(q, k, v, bias(3, 50), is_causal=True, enable_gqa=True)


def test_gradients_and_dropout_take_the_usual_fallback():
    q, k, v = operands()
    twin = q.requires_grad_().detach().requires_grad_()
    F.scaled_dot_product_attention(q, k, v, enable_gqa=True).square().sum().backward()
    F.scaled_dot_product_attention(twin, values_of(k), values_of(v), enable_gqa=True).square().sum().backward()
    torch.testing.assert_close(q.grad, twin.grad)
    assert not F.scaled_dot_product_attention(q.detach(), k, v, dropout_p=1.0, enable_gqa=True).any()


def test_wrong_calls_get_the_errors_of_torch():
    q, k, v = operands()
    with pytest.raises(RuntimeError, match=r"size of tensor|heads"):
        F.scaled_dot_product_attention(q, k, v)
    with pytest.raises(RuntimeError, match="same dtype"):
        F.scaled_dot_product_attention(q.half(), k, v, enable_gqa=True)
    with pytest.raises(RuntimeError, match="size"):
        F.scaled_dot_product_attention(q, k, v, torch.ones(40, 49, dtype=torch.bool), enable_gqa=True)


def test_autocast():
    q, k, v = operands()
    with on_fallback("raise"), torch.autocast("cpu", torch.bfloat16):
        got = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    assert_attention(got, q.bfloat16(), k, v)


def test_a_compiled_call_stays_packed_at_any_length(device):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(2 * q, k, v, attn_mask=mask, scale=0.1, enable_gqa=True)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for tokens in (50, 60, 70):
        q, k, v = operands(device, 1, tokens, torch.bfloat16)
        mask = torch.rand(3, 1, 1, tokens, device=device) < 0.7
        with on_fallback("raise"), torch.compiler.set_stance("fail_on_recompile" if tokens == 70 else "default"):
            assert_attention(compiled(q, k, v, mask), 2 * q, k, v, attn_mask=mask, scale=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("has_mask", [False, True])
def test_a_long_prompt_takes_bounded_memory(has_mask):
    q, k = (torch.randn(4, heads, 16384, 128, device="cuda", dtype=torch.bfloat16) for heads in (32, 8))
    k, mask = to_mx(k), torch.ones(16384, 16384, dtype=torch.bool, device="cuda").tril() if has_mask else None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = F.scaled_dot_product_attention(q, k, k, mask, is_causal=not has_mask, scale=0.03, enable_gqa=True)
    assert torch.cuda.max_memory_allocated() - before - got.nbytes < 4 * pieces.GPU_PIECE_BYTES
    assert_attention(got[3:, 28:, -1:], q[3:, 28:, -1:], k[3:, 7:], k[3:, 7:], scale=0.03)
