"""The forms that a batch may take. Each must give what its plain form gives."""

import copy
import dataclasses
from collections import UserDict, UserList, namedtuple
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from tiny_models import tiny, transformers
from torch import nn

from mx_tensor import MXInferenceConfig, quantize_, sensitivity

pytestmark = pytest.mark.filterwarnings("ignore:calibration does little")


def results(model, batches):
    effects = [layer.effect for layer in sensitivity(model, batches, "mxfp4").layers]
    report = quantize_(model := copy.deepcopy(model), MXInferenceConfig(weight="mxfp4"), calibration=batches)
    assert all(layer.calibrated or layer.skipped for layer in report.layers)
    return effects, [p.tolist() for p in model.parameters()]


def test_whatever_a_tokenizer_gives():
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(["[PAD]", "[UNK]", *"abcdef"])})
    model, texts = tiny("GPT2", num_hidden_layers=1).float(), ["a b c d e f", "f a"]
    want = results(model, [dict(tokenizer(text, return_tensors="pt")) for text in texts])
    for batches in (
        [(tokenizer(text),) for text in texts],
        [[tokenizer(text, return_tensors="pt")] for text in texts],
        [(dict(tokenizer(text, return_tensors="np")),) for text in texts],
        [tokenizer(texts)],
    ):
        assert results(model, batches) == want
    padded = tokenizer(texts, padding=True)
    assert results(model, [padded]) == results(model, [{key: torch.tensor(rows) for key, rows in padded.items()}])
    assert isinstance(padded["input_ids"], list)


def test_ids_in_lists_and_arrays():
    model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8))
    model.register_forward_pre_hook(lambda _, args: args[0].view(1, args[0].shape[1]))
    want = results(model, [torch.tensor([[2, 3, 4]])])
    for batch in ([2, 3, 4], [[2, 3, 4]], ([2, 3, 4],), np.array([2, 3, 4], dtype=np.uint16)):
        assert results(model, [batch]) == want


def test_a_processor_s_arrays_take_the_model_s_dtype():
    model, images = tiny("ViT", num_hidden_layers=1), torch.randn(2, 3, 16, 16)
    features = transformers.BatchFeature({"pixel_values": list(images.double().numpy())})
    assert results(model, [(features,)]) == results(model, [images.bfloat16()])


class Step(nn.Module):
    """Takes a mapping whole and writes to it, as the modules of sentence-transformers do."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, features):
        features["x"] = self.layer(features["x"].mul_(2))
        return features


def test_a_model_that_takes_a_mapping_gets_a_copy_and_its_mask_counts():
    model, x, mask = nn.Sequential(Step(), Step()), torch.randn(2, 9, 32), torch.arange(9) < torch.tensor([[9], [4]])
    given = transformers.BatchEncoding({"x": x.clone(), "attention_mask": mask})
    want = results(model, [({"x": x.where(mask[..., None], 9), "attention_mask": mask},)])
    assert results(model, [(given,)]) == results(model, [given]) == want and torch.equal(given["x"], x)


def test_mappings_at_any_depth_keep_their_class():
    class Nested(nn.Sequential):
        def forward(self, parts, scale):
            return self[0](parts[0]["text"].x * parts[1]["gain"] * scale)

    plain, x = nn.Sequential(nn.Linear(32, 8)), torch.randn(9, 32)
    model = Nested(*plain)
    text = UserDict(text=transformers.BatchEncoding({"x": x}))
    batch = ([text, MappingProxyType({"gain": torch.tensor(2.0)})], 4)
    assert results(model, [batch]) == results(plain, [8 * x])


@dataclasses.dataclass(slots=True)
class Record:
    x: torch.Tensor
    attention_mask: torch.Tensor
    labels: torch.Tensor | None = None


@pytest.mark.parametrize("kind", [Record, SimpleNamespace, namedtuple("Named", "x attention_mask")])
def test_a_batch_with_fields_is_copied_and_its_mask_counts(kind):
    class ReadsFields(nn.Sequential):
        def forward(self, batches):
            return self[0](batches[0].x.mul_(2))

    model, x, mask = ReadsFields(nn.Linear(32, 8)), torch.randn(1, 9, 32), torch.arange(9)[None] < 4
    given = kind(x=x.clone(), attention_mask=mask)
    assert results(model, [(UserList([given]),)]) == results(nn.Sequential(*model), [2 * x[:, :4]])
    assert torch.equal(given.x, x)


def test_a_loader_may_refill_one_buffer():
    model, data, buffer = nn.Linear(32, 8), torch.randn(3, 16, 32), torch.empty(16, 32)

    class Loader:
        def __iter__(self):
            return ({"input": buffer.copy_(x)} for x in data)

    assert results(model, Loader()) == results(model, list(data))
    with pytest.raises(TypeError, match="put it in a DataLoader"):
        results(model, torch.utils.data.TensorDataset(data))
