"""Shards are written a tensor at a time, and safetensors reads them."""

import weakref

import pytest
import torch
from safetensors import safe_open

import mx_tensor
from mx_tensor.checkpoint.files.shards import STORED_DTYPES
from mx_tensor.checkpoint.layouts import NATIVE
from mx_tensor.checkpoint.writing import write_shards


def bytes_of(t):
    return torch.empty(t.shape, dtype=t.dtype).copy_(t).untyped_storage().tolist()


@pytest.mark.parametrize("shard_bytes", [100, 10**6])
def test_every_dtype_and_shape(shard_bytes, tmp_path):
    raw = torch.randint(2, (3, 16), dtype=torch.uint8)
    tensors = {"odd": raw[0, :3]} | {name: raw.view(dtype) for name, dtype in STORED_DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.ones(3, 0), "strided é": torch.randn(3, 5).T}
    tensors |= {"one": torch.tensor(3.0).expand(1), "trained": torch.randn(2, requires_grad=True)}
    assert write_shards(tmp_path, tensors.items(), NATIVE, shard_bytes) == sum(t.nbytes for t in tensors.values())
    found = {}
    for file in tmp_path.glob("*.safetensors"):
        with safe_open(file, "pt") as opened:
            assert opened.metadata() == {"format": "pt"}
            found |= {name: opened.get_tensor(name) for name in opened.offset_keys()}
    assert found.keys() == tensors.keys() and (len(list(tmp_path.iterdir())) == 1) == (shard_bytes > 100)
    for name, t in tensors.items():
        assert (found[name].dtype, found[name].shape, bytes_of(found[name])) == (t.dtype, t.shape, bytes_of(t)), name


def test_no_tensor_is_held_for_its_shard(tmp_path):
    storages = []

    def tensors():
        for index in range(6):
            assert sum(storage() is not None for storage in storages) <= 1
            t = mx_tensor.to_mx(torch.randn(4, 32), "mxfp4") if index % 2 else torch.randn(4, 32)
            storages.append(weakref.ref(getattr(t, "qdata", t).untyped_storage()))
            yield str(index), t

    write_shards(tmp_path, tensors(), NATIVE, 10**6)
    assert len(storages) == 6


def test_a_name_is_stored_once_even_across_shards(tmp_path):
    tensors = {"a": mx_tensor.to_mx(torch.ones(1, 32), "mxfp4"), "a.scale": torch.ones(1)}
    with pytest.raises(ValueError, match=r"both be stored as a\.scale"):
        write_shards(tmp_path, tensors.items(), NATIVE, 1)
