import oracle
import pytest
import torch
from attention_oracle import assert_attention, values_of

from mx_tensor import Format, kernels, to_mx
from mx_tensor.kernels.generation.arguments import Ring

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter.


@pytest.mark.parametrize(
    "formats, width, group, slot, window, dtype",
    [
        (("mxfp6", "mxfp8"), 80, 2, 75, 70, torch.bfloat16),
        (("mxfp6", "mxfp8"), 80, 2, 75, None, torch.bfloat16),
        pytest.param(("mxfp8", "mxfp4"), 128, 4, 5000, None, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(("mxfp4", "mxfp6_e3m2"), 256, 7, 900, 512, torch.float16, marks=pytest.mark.gpu),
        pytest.param(("mxfp8_e5m2", "mxint8"), 64, 8, 0, None, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_the_new_token_is_cast_into_the_ring_and_seen(kernel_device, formats, width, group, slot, window, dtype):
    def randn(*shape):
        return torch.randn(shape).to(kernel_device, dtype)

    formats, heads, capacity, first = tuple(map(Format, formats)), 1 + (kernel_device == "cuda"), slot + 3, 11
    qkv, sinks = randn(2, (group + 2) * heads * width), 2 + randn(heads * group)
    k, v = (to_mx(randn(2, heads, capacity, width), fmt) for fmt in formats)
    for t in (k, v):
        t.scale.view(torch.uint8)[:, :, slot:] = 255
    before = [values_of(t) for t in (k, v)]
    mask = torch.ones(2, first + slot // 2, dtype=torch.bool, device=kernel_device)
    mask[1, : first + slot // 3] = False
    data, scales = ([getattr(t, part).data_ptr() for t in (k, v)] for part in ("qdata", "scale"))
    ring = Ring(slot, *data, capacity, window or capacity, mask.data_ptr(), mask.shape[1], *scales, first)
    # A quarter turn, which is exact.
    rotation, ring = (0 * randn(2, width // 2), 1 + 0 * randn(2, width // 2)), torch.tensor(ring, device=kernel_device)
    got = kernels.packed_attention.attend(formats, qkv, rotation, ring, width, group, 0.1, None, sinks, window)

    q, new_k, new_v = qkv.view(2, -1, 1, width).split([group * heads, heads, heads], 1)
    q, new_k = (torch.cat([-t[..., width // 2 :], t[..., : width // 2]], -1) for t in (q, new_k))
    for t, new, want in zip((k, v), (new_k, new_v), before, strict=True):
        want[:, :, slot : slot + 1] = oracle.round_trip(new, t.format.value, t.format.best_rounding.value)
        oracle.assert_identical(values_of(t), want)
    token = torch.arange(slot + 1)
    seen = (token > slot - (window or capacity)) & (token >= torch.tensor([0, slot // 3])[:, None, None, None])
    assert_attention(
        got.view(q.shape), q, k[:, :, : slot + 1], v[:, :, : slot + 1], attn_mask=seen, scale=0.1, sinks=sinks
    )
