import oracle
import pytest
import torch

from mx_tensor.distributed import encoding


def through_the_wire(weight, ranks, block_size):
    rows = -(-len(weight) // ranks)
    padded = torch.nn.functional.pad(weight, (0, 0, 0, rows * ranks - len(weight)))
    received = []
    for rank, shard in enumerate(padded.split(rows)):
        parts = encoding.encode(shard, rank * rows, block_size)
        assert [part.shape for part in parts] == encoding.part_shapes(*shard.shape, block_size)
        received.append(encoding.decode(parts, rank * rows, block_size, weight.dtype))
    return torch.cat(received)[: len(weight)]


def assert_same_casts(received, weight, block_size):
    for got, want in ((received, weight), (received.t(), weight.t())):
        casts = (oracle.quantize(t, "mxfp8_e4m3", "rceil", block_size) for t in (got, want))
        assert all(torch.equal(*parts) for parts in zip(*casts, strict=True))


@pytest.mark.parametrize("dtype", encoding.DTYPES, ids=str)
@pytest.mark.parametrize(("ranks", "block_size"), [(1, 32), (3, 32), (7, 16), (2, 128)])
def test_a_received_weight_casts_as_the_sent_one_along_both_axes(device, dtype, ranks, block_size):
    # Few bits make ties common, and the spread makes values subnormal in one of their two blocks.
    values = torch.randint(-64, 65, (250, 203)) * (1 + 2**-20 * torch.randint(-1, 2, (250, 203)))
    weight = (values * 2.0 ** (torch.randint(-14, 1, (250, 1)) + torch.randint(-14, 1, (203,)))).to(dtype)
    along_rows = oracle.round_trip(weight, "mxfp8_e4m3", "rceil", block_size)
    with pytest.raises(AssertionError):
        assert_same_casts(along_rows, weight, block_size)
    assert_same_casts(through_the_wire(weight.to(device), ranks, block_size), weight, block_size)


@pytest.mark.parametrize("dtype", encoding.DTYPES, ids=str)
def test_extreme_values_cast_alike_too(device, dtype):
    weight = torch.randn(100, 100).to(dtype)
    weight[3, 5], weight[40, 70], weight[41, 6], weight[99, 99] = (
        torch.nan,
        -torch.inf,
        torch.inf,
        torch.finfo(dtype).max,
    )
    weight[64:96, :32], weight[64:96, 32:64] = -0.0, weight[64:96, 32:64] * 2.0**-110
    assert_same_casts(through_the_wire(weight.to(device), 3, 32), weight, 32)
