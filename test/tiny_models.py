"""Small transformers models with random weights."""

import json

import pytest
import torch

from mx_tensor import MXTensor

transformers = pytest.importorskip("transformers")
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
_FAMILIES = {
    "Llama": ("LlamaForCausalLM", {"vocab_size": 96, "tie_word_embeddings": True}),
    "GPT2": ("GPT2LMHeadModel", {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2}),
    "Bert": ("BertForMaskedLM", {"vocab_size": 96}),
    # It computes otherwise if transformers has marked it as quantized.
    "Jamba": ("JambaForCausalLM", {"vocab_size": 96, "num_key_value_heads": 2, "num_experts": 2, "mamba_dt_rank": 32}),
    # Its checkpoints join q, k and v.
    "NomicBert": ("NomicBertForMaskedLM", {"vocab_size": 96}),
    # Its checkpoints use other names than its modules.
    "ViT": ("ViTForImageClassification", {"image_size": 16, "patch_size": 8}),
}


def tiny(family, **changes):
    name, fields = _FAMILIES[family]
    config = getattr(transformers, f"{family}Config")(**_SIZES | fields | changes)
    return getattr(transformers, name)(config).to(torch.bfloat16).eval()


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def output(model):
    generator = torch.Generator().manual_seed(0)
    is_text = model.main_input_name == "input_ids"
    x = torch.randint(96, (2, 7), generator=generator) if is_text else torch.randn(2, 3, 16, 16, generator=generator)
    with torch.no_grad():
        return model(x.to(model.device), **({"use_cache": False} if model.can_generate() else {})).logits


def assert_same(got, want):
    """The same bytes and settings in every parameter, with the packed ones frozen."""
    ours, theirs = (dict(model.named_parameters()) for model in (got, want))
    assert ours.keys() == theirs.keys()
    for name, p in ours.items():
        assert type(p) is type(theirs[name]), name
        assert p.dtype == theirs[name].dtype and torch.equal(p, theirs[name]), name
        if isinstance(p, MXTensor):
            assert repr(p) == repr(theirs[name]) and not p.requires_grad
            assert torch.equal(p._data, theirs[name]._data) and torch.equal(p._scale, theirs[name]._scale)
    # Casting a model also rounds its rotary frequencies, which loading computes anew.
    assert torch.equal(output(got.bfloat16()), output(want.bfloat16()))
