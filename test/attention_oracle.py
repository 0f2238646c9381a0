"""Attention in float64 over what `oracle` dequantizes, and a transformers cache that rounds as `oracle` does."""

import math

import oracle
import torch

from mx_tensor import Format


def values_of(t):
    return oracle.dequantize(t.qdata, t.scale, t.format.value, t.dtype, t.shape[-1])


def attention(q, k, v, attn_mask=None, is_causal=False, scale=None, sinks=None):
    """Of plain tensors. A query that sees no token gives zeros."""
    q, k, v = (t.detach().cpu().double() for t in (q, k, v))
    if q.ndim > 2:
        k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    mask = torch.ones(logits.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
    if mask is not None:
        logits = logits + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask).cpu()
    sink = torch.tensor(-math.inf) if sinks is None else sinks.cpu().double()[:, None, None]
    logits = torch.cat([logits, sink.expand(*logits.shape[:-1], 1)], -1)
    return logits.softmax(-1).masked_fill((logits == -math.inf).all(-1, keepdim=True), 0)[..., :-1] @ v


def assert_attention(got, q, k, v, **options):
    """Each block of each output is right for its own size, so that no large one hides an error in a small one."""
    want = attention(q, values_of(k), values_of(v), **options)
    assert (got.shape, got.dtype) == (want.shape, q.dtype)
    got = got.cpu().double()
    assert torch.equal(got.isnan(), want.isnan()) and torch.equal(got.isinf(), want.isinf())
    tolerance = {torch.bfloat16: 8e-3, torch.float16: 2e-3}.get(q.dtype, 2e-5)
    for ours, theirs in zip(*(t.nan_to_num(0, 0, 0).split(32, -1) for t in (got, want)), strict=True):
        floor = torch.finfo(q.dtype).smallest_normal
        error = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(floor)
        assert error.max() <= tolerance, error.max()


def rounding_cache(config, keys, values):
    import transformers

    class Rounding(transformers.DynamicCache):
        def update(self, k, v, *args, **kwargs):
            k, v = (
                oracle.round_trip(t, fmt.value, fmt.best_rounding.value).to(t.device)
                for t, fmt in ((k, Format(keys)), (v, Format(values)))
            )
            return super().update(k, v, *args, **kwargs)

    return Rounding(config=config)
