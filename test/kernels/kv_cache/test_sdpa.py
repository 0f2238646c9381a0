"""The kernels, through torch's function. Cases share what a kernel is compiled for, where they can."""

import math

import oracle
import pytest
import torch
import torch.nn.functional as F
from attention_oracle import assert_attention, values_of

from mx_tensor import MXTensor, kernels, on_fallback, to_mx
from mx_tensor.backends.attention import pieces, routing
from mx_tensor.backends.linear import forget_routes
from mx_tensor.kernels.kv_cache import tiling
from mx_tensor.tensor.ops.attention import attention_with_sinks

BF16, FP16 = torch.bfloat16, torch.float16
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter.


@pytest.fixture(params=["one launch if short", "two passes"])
def where(request, kernel_device, monkeypatch):
    """Nothing but the kernels can then serve."""
    if request.param == "two passes":
        monkeypatch.setattr(tiling, "MOST_TOKENS_IN_ONE_LAUNCH", 0)
    monkeypatch.setattr(routing, "takes_kernel", lambda _: True)
    monkeypatch.delattr(pieces, "attend")
    forget_routes()
    with on_fallback("raise"):
        yield kernel_device
    forget_routes()


def operands(where, formats=("mxfp8", "mxfp4"), width=64, group=2, tokens=70, positions=1, dtype=BF16, heads=(1, 1)):
    def randn(*shape, spread=1):
        sizes = 2.0 ** torch.randint(-spread, spread + 1, (*shape, -(-width // 32)))
        return (torch.randn(*shape, width) * sizes.repeat_interleave(32, -1)[..., :width]).to(where, dtype)

    q = randn(heads[0], positions, heads[1] * group).transpose(1, 2)
    return q, to_mx(randn(*heads, tokens), formats[0]), to_mx(randn(*heads, tokens, spread=4), formats[1])


def check(q, k, v, **options):
    # On a GPU the second call launches by address.
    for _ in range(1 + q.is_cuda):
        assert_attention(F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options), q, k, v, **options)


def on_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    "formats, width, group, tokens, positions, dtype, heads",
    [
        (("mxfp8", "mxfp4"), 64, 2, 70, 1, BF16, (1, 2)),
        (("mxfp4", "mxfp8"), 128, 7, 33, 1, BF16, (1, 1)),
        (("mxfp6", "mxint8"), 80, 3, 1, 2, FP16, (1, 1)),
        (("mxfp8_e5m2", "mxfp6_e3m2"), 256, 1, 40, 3, BF16, (1, 1)),
        (("mxfp4", "mxfp4"), 128, 4, 300, 1, BF16, (1, 1)),
        (("mxint8", "mxfp8_e5m2"), 160, 2, 20, 1, torch.float32, (1, 2)),
        on_gpu(("mxfp8", "mxfp8"), 128, 4, 512, 1, BF16, (8, 8)),
        on_gpu(("mxfp8", "mxfp8"), 128, 4, 9001, 1, BF16, (2, 2)),
        on_gpu(("mxfp4", "mxfp4"), 128, 4, 20000, 1, BF16, (1, 1)),
        on_gpu(("mxfp4", "mxfp4"), 256, 8, 3000, 2, BF16, (2, 1)),
        on_gpu(("mxfp8", "mxfp8"), 192, 71, 777, 1, FP16, (1, 1)),
        on_gpu(("mxfp4", "mxfp4"), 64, 8, 700, 1, BF16, (70, 8)),
    ],
)
def test_formats_and_shapes(where, monkeypatch, formats, width, group, tokens, positions, dtype, heads):
    """The exact way would hide a matmul that gave NaN, at a great cost in time."""
    launch, partials = kernels.launch.Launch.__call__, []

    def watched(self, *arguments):
        if self.bound.get("QUERIES") and arguments[8] is not None:
            partials.append(arguments[8].zero_())
        launch(self, *arguments)

    kernels.sdpa._plan.cache_clear()
    monkeypatch.setattr(kernels.launch.Launch, "__call__", watched)
    if where == "cpu" and dtype != torch.float32:
        monkeypatch.setattr("mx_tensor.kernels.kv_cache.passes.attend_exactly", None)
    check(*operands(where, formats, width, group, tokens, positions, dtype, heads))
    assert all(each.any() and each.isfinite().all() for each in partials)
    if not tiling.MOST_TOKENS_IN_ONE_LAUNCH:
        assert partials or dtype == torch.float32
    elif where == "cpu":
        assert not partials


def test_more_splits_than_the_second_pass_takes_at_once(where):
    check(*operands(where, ("mxfp8_e5m2", "mxfp6_e3m2"), 256, 1, 33 * tiling.LEAST_TOKENS_IN_A_SPLIT))


@pytest.mark.parametrize("programs, splits", [(64, 8), (32, 16), (128, 4), (300, 3), (500, 1), (600, 3), (5000, 1)])
def test_splits_fill_the_fewest_waves(programs, splits):
    assert tiling.split_count(tiling.Tiling(4, 64, 2, 3, 4), programs, 132, 32768, BF16) == splits


@pytest.mark.parametrize("fmt", oracle.FORMATS)
def test_every_finite_code_is_read_exactly(where, fmt):
    """A query that sees one token gives its value. This is what checks the PTX, and keys are decoded by the same."""
    data = oracle.every_code_and_scale(fmt)[0][:1].view(4, 1, 1, -1)
    if fmt.startswith("mxfp8"):
        data = data * torch.from_numpy(oracle.code_values(fmt))[data.long()].isfinite()
    v = MXTensor.from_parts(data.to(where), torch.full((4, 1, 1, 2), 120, dtype=torch.uint8, device=where), fmt)
    q = torch.ones(4, 1, 1, 64, dtype=BF16, device=where)
    assert torch.equal(F.scaled_dot_product_attention(q, to_mx(q, "mxfp8"), v).cpu(), values_of(v))


def test_masks(where):
    q, k, v = operands(where, positions=2, heads=(2, 1))
    padding = (torch.arange(70) >= torch.tensor([[0], [66]])).to(where)
    check(q, k, v, attn_mask=padding[:, None, None], scale=-0.3)
    varied = torch.rand(2, 2, 70, 2, device=where).mT < 0.5
    varied[0, 1, 0] = False
    check(q, k, v, attn_mask=varied)
    check(q, k, v, is_causal=True)
    added = torch.randn(2, 70, device=where).masked_fill(~padding, torch.finfo(BF16).min).to(BF16)
    added[0] = torch.finfo(BF16).min  # Finite, so every token counts the same.
    check(q, k, v, attn_mask=added)


def test_sinks(where):
    q, k, v = operands(where, heads=(1, 2))
    sinks = torch.tensor([-30, 2, 6, 9], dtype=BF16, device=where)
    assert_attention(attention_with_sinks(q, k, v, enable_gqa=True, sinks=sinks), q, k, v, sinks=sinks)


def test_views_and_broadcasts(where):
    q, k, v = operands(where, heads=(2, 1), tokens=9)
    check(q, k[:, :, 3:], v[:, :, 3:])
    check(q, k[:1], v[:1])
    check(q[0].mT.contiguous().mT, k[0], v[0])
    k, v = (to_mx(torch.randn(1, 5, 2, 64).to(q), fmt).transpose(1, 2) for fmt in ("mxfp8", "mxfp4"))
    check(q[:1], k, v)


@pytest.mark.parametrize("query, keys, values", [(100, -100, -118), (-100, 100, 120), (-20, 20, 25), (20, -20, -60)])
def test_extreme_scales(where, query, keys, values):
    q, k, v = operands(where, tokens=20)
    k, v = (to_mx(t.dequantize() * 2.0**power, t.format) for t, power in ((k, keys), (v, values)))
    check(q * 2.0**query, k, v)


def test_scales_far_apart_in_one_head(where):
    q, k, v = operands(where, tokens=20)
    q[..., :32] *= 2.0**-25
    k.scale.view(torch.uint8)[..., 0] += 25
    v.scale.view(torch.uint8)[..., 1] -= 70
    v.scale.view(torch.uint8)[..., 3, :] = 155
    check(q, k, v, attn_mask=(torch.arange(20, device=where) != 3)[None])


@pytest.mark.parametrize("dtype, byte", [(BF16, 254), (FP16, 142)])
def test_values_saturate_as_when_dequantized(where, dtype, byte):
    q, k, v = operands(where, tokens=20, dtype=dtype)
    v.scale.view(torch.uint8)[..., 0] = byte
    assert values_of(v).max() == torch.finfo(dtype).max
    check(q * 0.1, k, v)


def test_the_exact_way_finds_each_querys_mask_and_sink(where):
    q, k, v = operands(where, group=5, tokens=9, positions=2, heads=(2, 2))
    v.scale.view(torch.uint8)[1, 1] += 60
    mask, sinks = torch.rand(2, 10, 2, 9, device=where) < 0.7, torch.randn(10).to(q)
    out = attention_with_sinks(q, k, v, mask, enable_gqa=True, sinks=sinks)
    assert_attention(out, q, k, v, attn_mask=mask, sinks=sinks)


def test_nan_reaches_what_it_would_if_dequantized(where):
    q, k, v = operands(where, heads=(1, 5), group=1, tokens=9)
    k.scale.view(torch.uint8)[0, 0, 8, 1] = v.scale.view(torch.uint8)[0, 1, 2, 0] = 255
    k.qdata.view(torch.uint8)[0, 2, 4, 7] = 0x7F
    q[0, 3, 0, 5] = math.nan
    check(q, k, v)
    assert F.scaled_dot_product_attention(q, k, v).isnan().sum(-1).flatten().tolist() == [64, 32, 64, 64, 0]


@pytest.mark.gpu
def test_a_graph_reads_new_contents_and_makes_no_dense_copy(where):
    q, k, v = operands(where, ("mxfp8", "mxfp8"), 128, 4, 9001, heads=(2, 2))
    check(q, k, v)
    graph = torch.cuda.CUDAGraph()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.graph(graph):
        out = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    assert torch.cuda.max_memory_allocated() - before < k.qdata.nbytes / 2
    q.normal_()
    v.copy_(torch.randn(v.shape, device=where))
    graph.replay()
    assert_attention(out, q, k, v)


@pytest.mark.gpu
def test_offsets_beyond_32_bits(where):
    q, k, v = operands(where, ("mxfp8", "mxfp8"), 128, 4, 100, heads=(3, 1))
    memory = torch.empty(3, 2**31 + 2**20, dtype=torch.uint8, device=where)

    def spread_out(t, start):
        data = memory[:, start : start + 12800].view(3, 1, 100, 128).copy_(t.qdata.view(torch.uint8))
        return MXTensor.from_parts(data, t.scale, t.format)

    check(q, spread_out(k, 0), spread_out(v, 2**31))
