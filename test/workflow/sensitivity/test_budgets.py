"""propose(size=...), against the files that are then written."""

import copy
import itertools
import random
import re

import pytest
import torch
from expecttest import assert_expected_inline
from tiny_experts import tiny_moe
from tiny_models import tiny

import mx_tensor
from mx_tensor import LayerSensitivity, MXInferenceConfig, SensitivityReport, quantize_, sensitivity
from mx_tensor.workflow.sensitivity.budget import mix_for_size
from mx_tensor.workflow.sensitivity.sizes import Footprint, size_in_bytes

FORMATS = ["mxfp4", "nvfp4", "mxfp6", "mxfp8"]
MODELS = {
    "tied": lambda: tiny("Llama", hidden_size=128, intermediate_size=256, vocab_size=512),
    "untied": lambda: tiny("Llama", hidden_size=128, intermediate_size=256, vocab_size=512, tie_word_embeddings=False),
    "experts": lambda: tiny_moe("Mixtral", torch.bfloat16, hidden_size=128, intermediate_size=128),
}


def least_of(report):
    with pytest.raises(ValueError, match="the least that can be met") as error:
        report.propose(size=1000)
    words, exact = re.search(r"is (\S+) \(([\d,]+) bytes", str(error.value)).groups()
    return words, int(exact.replace(",", ""))


@pytest.mark.parametrize("kind", MODELS)
def test_the_files_fit_and_come_close(kind, tmp_path):
    model = MODELS[kind]()
    report = sensitivity(model, [torch.randint(96, (2, 24))], FORMATS)
    words, least = least_of(report)
    assert report.propose(size=words)
    with pytest.raises(ValueError):
        report.propose(size=least - 1)
    for size in (least, int(1.3 * least), 2 * least):
        quantize_(packed := copy.deepcopy(model), mix := report.propose(size=size))
        packed.save_pretrained(tmp_path)
        assert 0.95 * size <= (tmp_path / "model.safetensors").stat().st_size <= size
        mx_tensor.save(packed, tmp_path / "one")
        assert (tmp_path / "one").stat().st_size <= size
        for block in ("model.layers.0.", "model.layers.1."):
            for joined in (r"self_attn\.[qkv]_proj", r"mlp\.(gate_proj|up_proj|experts\..*)"):
                assert len({config for name, config in mix.items() if re.fullmatch(block + joined, name)}) == 1
    assert set(report.propose(size="1GB").values()) == {None}
    assert not {"model.embed_tokens", "lm_head"} & report.propose(bits=5).keys()


@pytest.mark.parametrize("tied", [False, True])
def test_the_effects_of_an_embedding_and_a_head_estimate_kl(tied):
    model, ids = tiny("Llama", tie_word_embeddings=tied).float(), torch.randint(96, (4, 8, 24))
    layers = sensitivity(model, list(ids), "mxfp4").embeddings
    assert [layer.name for layer in layers] == ["model.embed_tokens", "lm_head"][: 2 - tied]
    for layer in layers:
        quantize_(rounded := copy.deepcopy(model), {layer.name: MXInferenceConfig(weight="mxfp4")})
        p, q = (each(ids.flatten(0, 1)).logits.double().log_softmax(-1) for each in (model, rounded))
        assert layer.effect["mxfp4"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.35)


def test_layers_that_a_filter_leaves_count_as_dense(tmp_path):
    model = MODELS["tied"]()
    report = sensitivity(model, [torch.randint(96, (2, 24))], filter_fn=lambda _, name: ".mlp." in name)
    quantize_(model, mix := report.propose(size="550kB"))
    model.save_pretrained(tmp_path)
    assert all(".mlp." in name for name in mix)
    assert 0.95 * 550_000 <= (tmp_path / "model.safetensors").stat().st_size <= 550_000


def test_a_budget_of_bits_gives_joined_layers_one_format():
    def layer(name, effect):
        return LayerSensitivity(name, (1, 32), {"mxfp4": 17, "mxint8": 33}, {}, {"mxfp4": effect, "mxint8": 0})

    report = SensitivityReport((layer("a.gate_proj", 9), layer("a.up_proj", 0), layer("a.down_proj", 1)), "KL")
    assert [config.weight for config in report.propose(5.6).values()] == ["mxfp4", "mxfp4", "mxint8"]
    assert [config.weight for config in report.propose(7).values()] == ["mxint8", "mxint8", "mxfp4"]


def test_the_mix_is_near_the_best_of_all_when_one_layer_is_large():
    draw = random.Random(0)
    rows = dict(zip("abcdefg", [60, 8, 4, 4, 3, 2, 2], strict=True))
    sizes = {name: {"mxfp4": 4 * n, "mxfp8": 8 * n, "dense": 16 * n} for name, n in rows.items()}
    for budget in range(400, 1300, 60):
        effects = {name: {"mxfp4": (e := n * draw.uniform(1, 3)), "mxfp8": e / 4} for name, n in rows.items()}

        def total(table, mix):
            return sum(table[name].get(fmt, 0) for name, fmt in zip(rows, mix, strict=True))

        every = itertools.product(sizes["a"], repeat=len(rows))
        best = min(total(effects, mix) for mix in every if total(sizes, mix) <= budget)
        mix = mix_for_size(budget + 10, Footprint(sizes, 10), {name: (n, 8) for name, n in rows.items()}, effects)
        assert total(sizes, mix.values()) <= budget and total(effects, mix.values()) <= 1.05 * best


def test_a_layer_that_was_never_reached_is_treated_as_a_typical_one():
    effects = {name: {"mxfp4": effect} for name, effect in {"low": 1, "unseen": 0, "high": 9}.items()}
    footprint = Footprint({name: {"mxfp4": 1, "dense": 4} for name in effects}, 0)
    mix = mix_for_size(9, footprint, dict.fromkeys(effects, (1, 2)), effects)
    assert mix == {"low": "mxfp4", "unseen": "dense", "high": "dense"}


def test_sizes_as_people_write_them():
    sizes = ["4.5GB", " 4.5 gb ", "4.5G", "4500MB", "4500000000", 4.5e9, "2GiB", ".5kB", "8.2 MB", "1TB", "12B"]
    assert list(map(size_in_bytes, sizes)) == [4_500_000_000] * 6 + [2**31, 500, 8_200_000, 10**12, 12]
    report, lines = SensitivityReport((), "KL"), []
    for budget in ({}, {"bits": 5, "size": 9}, *({"size": size} for size in ("4,5GB", "-1GB", torch.nan, True, "1GB"))):
        with pytest.raises((ValueError, TypeError)) as error:
            report.propose(**budget)
        lines.append(str(error.value))
    assert_expected_inline(
        "\n".join(lines),
        """\
propose takes one budget: either bits=5.25 or size="4.5GB"
propose takes one budget: either bits=5.25 or size="4.5GB"
cannot read the size '4,5GB'; write it as 4.5GB, 700MB, 2GiB or a number of bytes
cannot read the size '-1GB'; write it as 4.5GB, 700MB, 2GiB or a number of bytes
cannot read the size nan; write it as 4.5GB, 700MB, 2GiB or a number of bytes
a size is a number of bytes, or a string such as '4.5GB', not True
this report does not know the size of its model; call sensitivity again, or give bits""",
    )
