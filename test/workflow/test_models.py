"""quantize_ and dequantize_ on awkward models."""

import copy
import io
import signal
import sys
import weakref

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

from mx_tensor import MXInferenceConfig, MXTensor, dequantize_, on_fallback, quantize_
from mx_tensor.common import progress
from mx_tensor.tensor.convert import cast
from mx_tensor.workflow import quantize
from mx_tensor.workflow import weights as weights_module

FP4, FP6, FP8 = (MXInferenceConfig(weight=name) for name in ("mxfp4", "mxfp6", "mxfp8"))


def formats(model):
    return {
        name: str(p.format) for name, p in model.named_parameters(remove_duplicate=False) if isinstance(p, MXTensor)
    }


def outcomes(report):
    return "\n".join(
        f"{layer.name}: {layer.format or layer.skipped}"
        + (f", as {layer.shares_weight_with}" * bool(layer.shares_weight_with))
        for layer in report.layers
    )


def three_layers():
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))


@pytest.mark.parametrize("cross", [False, True])
def test_attention_casts_every_projection_s_input(cross, device):
    sizes = {"kdim": 40, "vdim": 72} if cross else {}
    attention = nn.MultiheadAttention(64, 4, batch_first=True, **sizes).to(device).eval()
    twin = copy.deepcopy(attention)
    report = quantize_(attention, MXInferenceConfig(weight="mxfp6", activation="mxfp4", rounding="floor"))
    assert [layer.name for layer in report.layers] == [
        *(["q_proj", "k_proj", "v_proj"] if cross else ["in_proj"]),
        "out_proj",
    ]
    twin.load_state_dict(attention.state_dict())
    # With the identity as its last projection, the twin's output is what that projection is given.
    last = twin.out_proj.weight.detach().clone()
    nn.init.eye_(twin.out_proj.weight)
    x = torch.randn(2, 5, 64, device=device)
    inputs = (x, torch.randn(2, 7, 40, device=device), torch.randn(2, 7, 72, device=device)) if cross else (x, x, x)

    def cast(t):
        return oracle.round_trip(t, "mxfp4").to(device)

    with torch.no_grad(), on_fallback("raise"):
        want = cast(twin(*map(cast, inputs))[0]).double() @ last.double().T
        for run in (attention, torch.compile(attention, backend="aot_eager")):
            oracle.assert_matmul(run(*inputs)[0], want)


def test_torch_s_transformer_there_and_back(device):
    model = nn.Transformer(64, 4, 1, 1, 96, dropout=0, batch_first=True).to(device).eval()
    model.decoder.layers[0].linear1.requires_grad_(False)
    before = {name: p.requires_grad for name, p in model.named_parameters()}
    source, target = torch.randn(2, 5, 64, device=device), torch.randn(2, 3, 64, device=device)
    quantize_(model, FP4)
    assert len(formats(model)) == sum(p.ndim == 2 for p in model.parameters()) == 10
    with torch.no_grad(), on_fallback("raise"):
        packed = model(source, target)
    model = copy.deepcopy(model)
    with torch.inference_mode():
        dequantize_(model)
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert {name: p.requires_grad for name, p in model.named_parameters()} == before
    assert (model.encoder.use_nested_tensor, model.encoder.layers[0].activation_relu_or_gelu) == (True, 1)
    assert not any("mx_tensor" in name for module in model.modules() for name in vars(module))
    out = model(source, target)
    out.sum().backward()
    oracle.assert_matmul(packed, out.detach().double())


def test_ties_of_every_kind_and_layers_that_would_grow():
    class Scaled(nn.Linear):
        def forward(self, x):
            return x @ (2 * self.weight).T

    names = ["shared", "by_data", "by_data_too", "decoder", "held"]
    model = nn.ModuleDict({"embed": nn.Embedding(64, 64)} | {name: nn.Linear(64, 64) for name in names})
    model.update({"again": model.shared, "narrow": nn.Linear(3, 64), "subclass": Scaled(64, 2)})
    model.by_data_too.weight.data = model.by_data.weight.data
    model.decoder.weight = nn.Parameter(model.embed.weight.t())
    model.register_buffer("reference", model.held.weight.data)
    report = quantize_(model, FP8)
    assert_expected_inline(
        outcomes(report),
        """\
embed: an embedding
shared: mxfp8_e4m3
by_data: mxfp8_e4m3
by_data_too: mxfp8_e4m3, as by_data
decoder: it shares memory with embed, in another shape
held: mxfp8_e4m3
again: mxfp8_e4m3, as shared
narrow: too narrow: whole blocks would be no smaller
subclass: mxfp8_e4m3""",
    )
    assert all(layer.bytes_after <= layer.bytes_before for layer in report.layers)
    assert torch.equal(model.subclass(torch.eye(64)), 2 * model.subclass.weight.dequantize().T)
    for is_packed in (True, False):
        assert model.by_data.weight is model.by_data_too.weight
        assert model.reference.data_ptr() == model.held.weight.data_ptr()
        assert isinstance(model.reference, MXTensor) == is_packed
        assert "reference" in dict(model.named_buffers())
        dequantize_(model)


def test_configs_by_name_pattern():
    def block():
        return nn.ModuleDict({"attn": nn.Linear(64, 8), "mlp": nn.Sequential(nn.Linear(64, 8), nn.Linear(64, 8))})

    heads = {"lm_head": nn.Linear(64, 8), "other": nn.Linear(64, 8)}
    model = nn.ModuleDict({"embed": nn.Embedding(9, 64), "blocks": nn.ModuleList([block(), block()])} | heads)
    patterns = {"blocks.0.mlp.1": None, "*.mlp": FP4, "lm_head": FP6, "[be]*": FP8}
    assert_expected_inline(
        outcomes(quantize_(torch.compile(model), patterns)).replace("_orig_mod.", ""),
        """\
embed: an embedding
blocks.0.attn: mxfp8_e4m3
blocks.0.mlp.0: mxfp4
blocks.0.mlp.1: the pattern 'blocks.0.mlp.1' leaves it
blocks.1.attn: mxfp8_e4m3
blocks.1.mlp.0: mxfp4
blocks.1.mlp.1: mxfp4
lm_head: mxfp6_e2m3
other: no pattern matches it""",
    )
    # Quantizing again converts what is left, and rounds nothing twice.
    weight = model.blocks[0].attn.weight
    assert_expected_inline(
        outcomes(quantize_(model, FP4)),
        """\
embed: an embedding
blocks.0.attn: already mxfp8_e4m3; call dequantize_ first to change its config
blocks.0.mlp.0: already mxfp4
blocks.0.mlp.1: mxfp4
blocks.1.attn: already mxfp8_e4m3; call dequantize_ first to change its config
blocks.1.mlp.0: already mxfp4
blocks.1.mlp.1: already mxfp4
lm_head: the output head
other: mxfp4""",
    )
    assert model.blocks[0].attn.weight is weight


def test_what_matches_nothing_says_so():
    with pytest.warns(UserWarning) as caught:
        quantize_(three_layers(), FP4, lambda module, name: "mlp" in name)
        quantize_(three_layers(), {"*.mpl": FP4, "*": FP8, "1": FP4})
    assert {warning.filename for warning in caught} == {__file__}
    messages = [str(warning.message) for warning in caught]
    for config in ({}, {"*": "mxfp4"}, {nn.Linear: FP4}):
        with pytest.raises(TypeError) as error:
            quantize_(three_layers(), config)
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
filter_fn chose no layer, so nothing was quantized; the layers have names such as '0', '1', '2'
the pattern '*.mpl' matches no layer; the layers have names such as '0', '1', '2'
the pattern '1' has no effect: an earlier pattern takes its layers, or they are converted only by their exact names
config must be a config such as MXInferenceConfig(weight="mxfp4"), or a dict of them by name pattern, not {}
the value for '*' must be a config such as MXInferenceConfig(weight="mxfp4"), or None, not 'mxfp4'
the keys of config are name patterns, such as "*.mlp.*", not <class 'torch.nn.modules.linear.Linear'>""",
    )


def on_each_cast(monkeypatch, action):
    calls = []
    monkeypatch.setattr(weights_module, "cast", lambda *args: calls.append(action(len(calls))) or cast(*args))
    return calls


@pytest.mark.parametrize(
    ("failure", "at_cast"),
    [
        (torch.OutOfMemoryError("out of memory"), 2),
        (KeyboardInterrupt(), 2),
        (torch.OutOfMemoryError("out of memory"), 5),
    ],
    ids=repr,
)
def test_a_failure_at_the_last_layer_leaves_the_model_unchanged(failure, at_cast, monkeypatch):
    def fail(count):
        if count == at_cast:
            raise copy.copy(failure)

    model = three_layers()
    before = list(model.parameters())
    monkeypatch.setattr(quantize, "_KEPT_BYTES", 0)
    on_each_cast(monkeypatch, fail)
    with pytest.raises(type(failure)) as error:
        quantize_(model, FP4)
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
    assert isinstance(failure, KeyboardInterrupt) or "out of memory\nquantize_ failed at layer 2" in str(error.value)


@pytest.mark.parametrize("is_held", [True, False])
def test_a_late_failure_puts_back_the_weights_that_are_still_in_memory(is_held, monkeypatch):
    model = three_layers()
    held = model.state_dict() if is_held else {}
    monkeypatch.setattr(quantize, "_KEPT_BYTES", 0)
    on_each_cast(monkeypatch, lambda count: 1 / (count - 5))
    with pytest.raises(ZeroDivisionError, match="unchanged" if is_held else "2 weights were already freed"):
        quantize_(model, FP4)
    assert len(formats(model)) == (0 if is_held else 2)
    assert all(
        model.get_parameter(name).is_set_to(t) and model.get_parameter(name).requires_grad for name, t in held.items()
    )


def test_what_is_skipped_is_not_touched():
    layers = (
        nn.Linear(64, 64),
        # Newer versions of torch cannot script.
        getattr(torch.jit, "script", lambda module: module)(nn.LayerNorm(64)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)),
    )
    model = nn.Sequential(*layers, *three_layers())
    model[4].weight = model[3].weight
    before = copy.deepcopy(model[1:].state_dict())
    quantize_(model, {"3": FP4, "4": None, "5": None, "*": FP4})
    assert formats(model) == {"0.weight": "mxfp4"}
    torch.testing.assert_close(model[1:].state_dict(), before, rtol=0, atol=0)


def test_a_large_model_frees_each_dense_weight_as_it_goes_and_is_never_half_converted(monkeypatch):
    model = three_layers()
    weights = [weakref.ref(layer.weight) for layer in model]

    def count_alive(count):
        if count == 4:
            signal.raise_signal(signal.SIGINT)
        return sum(weight() is not None for weight in weights)

    monkeypatch.setattr(quantize, "_KEPT_BYTES", 0)
    alive, handler = on_each_cast(monkeypatch, count_alive), signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        quantize_(model, FP4)
    signal.signal(signal.SIGINT, handler)
    assert alive == [3, 3, 3, 3, 2, 1]
    assert len(formats(model)) == 3


@pytest.mark.parametrize(("is_terminal", "quiet_seconds"), [(True, 0), (True, 60), (False, 0)])
def test_the_progress_bar_shows_only_for_long_work_on_a_terminal(is_terminal, quiet_seconds, monkeypatch):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    quantize_(three_layers(), FP4)
    assert "0/3" in stream.getvalue() if is_terminal and not quiet_seconds else stream.getvalue() == ""


def test_accelerate_offloads_data_and_scales_together(device):
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(*three_layers(), nn.Linear(64, 64)), torch.randn(3, 64)
    model[3].weight = model[0].weight
    quantize_(model, MXInferenceConfig(weight="mxfp4", activation="mxfp8"))
    want = model(x).double()
    places = {"0": "cpu", "1": 0, "2": "cpu", "3": "cpu"} if device == "cuda" else None
    runs = [accelerate.cpu_offload(copy.deepcopy(model), torch.device(device))]
    runs += [accelerate.dispatch_model(copy.deepcopy(model), places)] if places else []
    for offloaded in runs:
        for _ in range(2):
            oracle.assert_matmul(offloaded(x.to(device)), want)
            assert isinstance(offloaded[0].weight, nn.Parameter) and offloaded[0].weight.scale.is_meta

    report = quantize_(accelerate.cpu_offload(three_layers(), torch.device(device)), FP4)
    assert report.layers[0].skipped == "accelerate has offloaded its weight; quantize before offloading"
