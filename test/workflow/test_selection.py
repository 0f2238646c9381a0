"""Which layers are converted: routers, weights that a model misuses, odd names, and a second call."""

import copy
import sys

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

from mx_tensor import (
    LayerSensitivity,
    MXInferenceConfig,
    MXQATConfig,
    MXTensor,
    SensitivityReport,
    quantize_,
    sensitivity,
)

FP4, FP6, FP8 = (MXInferenceConfig(weight=name) for name in ("mxfp4", "mxfp6", "mxfp8"))
SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}


def build(name, **fields):
    model_class = getattr(pytest.importorskip("transformers"), name)
    return model_class(model_class.config_class(**fields)).eval()


def skipped_as(report, words):
    return [layer.name for layer in report.layers if words in (layer.skipped or "")]


@pytest.mark.filterwarnings("ignore:the experts")
@pytest.mark.parametrize(
    ("name", "fields", "router"),
    [
        ("SwitchTransformersModel", {"num_layers": 4, "num_decoder_layers": 3}, "router.classifier"),
        ("NllbMoeModel", {"encoder_layers": 4, "decoder_layers": 1}, "router.classifier"),
        ("JetMoeModel", {"num_hidden_layers": 1}, "router.layer"),
        ("Llama4TextModel", {"num_hidden_layers": 1}, "router"),
        ("DogeModel", {"num_hidden_layers": 1, "is_moe": True}, "router_gate"),
        ("DbrxModel", {"n_layers": 1, "attn_config": {"rope_theta": 1e4}}, "router.layer"),
    ],
)
def test_the_routers_of_transformers_stay_dense(name, fields, router):
    with torch.device("meta"):
        model = build(name, **fields, **({"num_experts": 4} if name.startswith("Nllb") else {}))
    report, want = quantize_(model, FP4), [name for name, _ in model.named_modules() if name.endswith(router)]
    assert want and skipped_as(report, "a router") == want
    assert all(layer.format or layer.name in want or "embedding" in layer.skipped for layer in report.layers)


def glu(gate="gate", width=96):
    return {gate: nn.Linear(64, width), "up": nn.Linear(64, width), "down": nn.Linear(width, 64)}


def test_routers_of_one_s_own_and_gates_that_are_none():
    def four():
        return nn.ModuleList(nn.ModuleDict(glu()) for _ in range(4))

    def scores(count=4):
        return nn.Linear(64, count)

    blocks = [
        ({"experts": four(), "gate": scores(), "head": scores()}, ["gate"]),
        ({"experts": four(), "gate": scores(16)}, ["gate"]),
        ({"experts": four(), "w_gate": scores(), "w_noise": scores()}, ["w_gate", "w_noise"]),
        ({"experts": four(), "chooser": scores(), "out": scores(64), "value": scores(1)}, ["chooser"]),
        ({"experts": four(), "gating": nn.Sequential(scores(64), scores())}, ["gating.0", "gating.1"]),
        ({"ffns": four(), "gate": scores()}, ["gate"]),
        ({"expert_0": scores(64), "expert_1": scores(64), "gate": scores(2)}, ["gate"]),
        ({"experts": four(), "router": scores(), **glu("gate_proj", 32)}, ["router"]),
        ({"experts": four(), "shared_experts": nn.ModuleDict(glu()), "output_gate": scores(64)}, []),
        ({"layers": four(), "head": scores(), "gate": scores(8)}, []),
        ({"router": nn.ModuleDict({"query": scores(64), "document": scores(64)})}, []),
        (glu(width=32), []),
    ]
    for children, routers in blocks:
        assert skipped_as(quantize_(nn.ModuleDict(children), FP4), "a router") == routers, list(children)


@pytest.mark.filterwarnings("ignore:calibration does little")
@pytest.mark.parametrize("every", [1, 0])
def test_rwkv_keeps_the_weights_that_it_rescales(every):
    model, ids = build("RwkvForCausalLM", **SIZES, rescale_every=every), torch.randint(96, (2, 5))
    twin = copy.deepcopy(model)
    sensitivity(model, [ids], "mxfp4")
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    report = quantize_(model, FP4, lambda _, name: "blocks" in name, calibration=[ids])
    rescaled = [f"rwkv.blocks.{i}.{name}" for i in range(2) for name in ("attention.output", "feed_forward.value")]
    assert skipped_as(report, "rescales its weight in place") == (rescaled if every else [])
    twin.load_state_dict(model.state_dict())
    for training in (False, True, False):
        oracle.assert_matmul(model.train(training)(ids).logits, twin.train(training)(ids).logits.detach().double())


def test_an_embedding_with_a_max_norm_is_neither_packed_nor_changed_by_a_study():
    model = nn.Sequential(nn.Embedding(64, 32, max_norm=1), nn.Linear(32, 8))
    before, ids = model[0].weight.clone(), [torch.arange(64)]
    sensitivity(model, ids, "mxfp4")
    assert skipped_as(quantize_(model, FP4, lambda *_: True, calibration=ids), "max_norm") == ["0"]
    assert torch.equal(model[0].weight, before)


def test_qat_that_would_train_nothing_warns():
    with pytest.warns(UserWarning, match=r"frozen, so none will train; call model.requires_grad_\(\)"):
        quantize_(layer := nn.Linear(32, 8).requires_grad_(False), MXQATConfig())
    quantize_(layer, FP4)
    with pytest.warns(UserWarning, match="call dequantize_ first to train it"):
        quantize_(layer, MXQATConfig())


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("MambaModel", {"time_step_rank": 32}),
        ("BloomModel", {"pretraining_tp": 2, "slow_but_exact": True}),
        ("MobileBertForMaskedLM", {"embedding_size": 32, "intra_bottleneck_size": 32}),
    ],
)
def test_qat_does_not_claim_a_layer_that_is_never_called(name, fields):
    model, ids, called = build(name, **SIZES | fields), torch.randint(96, (2, 5)), set()
    packed = copy.deepcopy(model)
    report = quantize_(model, MXQATConfig(weight="mxfp4"))
    for layer in report.layers:
        model.get_submodule(layer.name).register_forward_hook(lambda *_, name=layer.name: called.add(name))
    bypassed, got = skipped_as(report, "without calling it"), model(ids)[0]
    assert bypassed and not called & {*bypassed}
    quantize_(packed, dict.fromkeys(bypassed) | {"*": FP4})
    oracle.assert_matmul(got, packed(ids)[0].detach().double())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rounding": "ceil"}, "rounding=rne, activation rounding=rceil"),
        ({"rounding": "rne"}, "activation rounding=rceil"),
        ({"activation": None}, "activation=mxfp8_e4m3"),
        ({"block_size": 64}, "block_size=32"),
        ({"backend": "torch"}, "backend=auto"),
    ],
)
def test_quantizing_again_names_what_differs_and_the_cure(change, words, recwarn):
    layer, fields = nn.Linear(64, 8), {"weight": "mxfp4", "activation": "mxfp8"}
    quantize_(layer, MXInferenceConfig(**fields))
    assert quantize_(layer, MXInferenceConfig(**fields)).layers[0].skipped == "already mxfp4" and not recwarn
    with pytest.warns(UserWarning, match=f"nothing was quantized.*{words}; call dequantize_"):
        report = quantize_(layer, MXInferenceConfig(**fields | change))
    assert report.layers[0].skipped == f"already mxfp4 with {words}; call dequantize_ first to change its config"


ODD_NAMES = ["*", "[*]", "a?", "ab", "w[0]", "w0", "[", "]", "[!a]", "a*", "\x1b[2J", "two\nlines", "\\", "$x^$"]


def odd_model():
    model = nn.Sequential()
    for name in ODD_NAMES:
        model.add_module(name, nn.Linear(32, 32))
    return model


def test_a_proposal_gives_each_name_its_own_format(recwarn):
    for wide in ODD_NAMES:
        sizes = {"mxfp4": 544, "mxfp8_e4m3": 1056}
        layers = [LayerSensitivity(n, (32, 32), sizes, {}, {"mxfp4": n == wide, "mxfp8_e4m3": 0}) for n in ODD_NAMES]
        report = quantize_(odd_model(), SensitivityReport(tuple(layers), "KL").propose(8))
        assert [layer.format for layer in report.layers] == [[*sizes][name == wide] for name in ODD_NAMES]
    assert not recwarn


def test_a_layer_s_own_name_is_no_wildcard_but_a_star_is_all():
    model = odd_model().append(nn.Embedding(4, 32))
    report = quantize_(model, {"w[0]": FP8, "a?": FP6, "*": FP4})
    others = {layer.name: layer.format for layer in report.layers if layer.format != "mxfp4"}
    assert others == {"a?": "mxfp6_e2m3", "w[0]": "mxfp8_e4m3", "14": None}
    assert quantize_(nn.ModuleDict({"*": nn.Embedding(4, 32)}), FP4).layers[0].skipped == "an embedding"


def test_control_characters_in_names_are_spelled_out(tmp_path):
    model, x = nn.Sequential(), torch.randn(8, 32)
    model.add_module("\x1b[2J$^$\n", nn.Linear(32, 32))
    model.add_module("twin", nn.Linear(32, 32))
    model[1].weight = model[0].weight
    studied = sensitivity(model, [x], "mxfp4")
    with pytest.raises(ValueError) as error:
        quantize_(model, FP4, calibration=[x * torch.nan])
    with pytest.warns(UserWarning) as caught:
        report = quantize_(model, FP4, calibration=[x])
    assert report.layers[0].name == studied.layers[0].name == "\x1b[2J$^$\n" and isinstance(model[0].weight, MXTensor)
    texts = [str(each) for each in (studied, report, error.value, caught[0].message)]
    assert_expected_inline(repr([text.count(r"\x1b[2J$^$\n") for text in texts]), """[1, 2, 1, 1]""")
    assert not any("\x1b" in text for text in texts)
    pytest.importorskip("matplotlib")
    labels = [text.get_text() for axes in studied.plot(tmp_path / "plot.svg").axes for text in axes.texts]
    assert labels == [r" \x1b[2J$^$\n"]


def calls_in(work):
    count, previous = 0, sys.getprofile()

    def on_call(*_):
        nonlocal count
        count += 1

    sys.setprofile(on_call)
    try:
        work()
    finally:
        sys.setprofile(previous)
    return count


@pytest.mark.parametrize("pattern", ["{}.0", "{}.*"])
def test_the_work_of_choosing_grows_as_the_layers_do(pattern):
    def calls(count):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 1)) for _ in range(count)))
        return calls_in(lambda: quantize_(model, {pattern.format(index): None for index in range(count)}))

    calls(1)
    assert calls(300) < 13 * calls(30)


def test_the_work_of_proposing_grows_as_the_layers_do():
    def calls(count):
        sizes, effects = {"mxfp4": 17, "mxfp8_e4m3": 33}, {"mxfp4": 1.0, "mxfp8_e4m3": 0.0}
        layers = tuple(LayerSensitivity(str(index), (1, 32), sizes, {}, effects) for index in range(count))
        return calls_in(lambda: SensitivityReport(layers, "KL").propose(7))

    assert calls(1000) < 11 * calls(100)
