"""quantize_ with calibration."""

import copy
import itertools

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from tiny_models import assert_same, tiny, transformers
from torch import nn

import mx_tensor
from mx_tensor import Format, MXInferenceConfig, MXTensor, quantize_
from mx_tensor.calibration import sequence

FP4 = MXInferenceConfig(weight="mxfp4")
pytestmark = pytest.mark.filterwarnings("ignore:calibration does little")


def correlated(count, rows, width):
    """Mostly in a subspace, as real inputs are."""
    return torch.randn(count, rows, 8) @ torch.randn(8, width) + 0.1 * torch.randn(count, rows, width)


def twins(model, batches, config=FP4, **options):
    """Plainly rounded, and calibrated."""
    plain, calibrated = copy.deepcopy(model), copy.deepcopy(model)
    quantize_(plain, config)
    quantize_(calibrated, config, calibration=batches, **options)
    return plain, calibrated


@torch.no_grad()
def gain(model, pair, run):
    plain, calibrated = ((run(each).double() - run(model).double()).norm() for each in pair)
    return (plain / calibrated).item()


def same_bytes(a, b):
    pairs = [(p, q) for p, q in zip(a.parameters(), b.parameters(), strict=True) if isinstance(p, MXTensor)]
    return bool(pairs) and all(torch.equal(p._data, q._data) and torch.equal(p._scale, q._scale) for p, q in pairs)


@pytest.fixture
def studied(monkeypatch):
    """The sums of x x^T that each layer is rounded by, in order."""
    seen, original = {}, sequence.round_group

    def spy(group, hessian, *rest):
        seen.update({target.name: hessian.matrix.clone() for target in group})
        return original(group, hessian, *rest)

    monkeypatch.setattr("mx_tensor.calibration.hessian._MOST_TIMES_THE_MEDIAN", torch.inf)
    monkeypatch.setattr(sequence, "round_group", spy)
    return seen


def assert_sums(hessian, rows):
    rows = rows.flatten(0, -2).double()
    assert (hessian - rows.T @ rows).norm() <= 1e-4 * (rows.T @ rows).norm()


@pytest.mark.parametrize("fmt", list(map(Format, oracle.FORMATS)))
@pytest.mark.parametrize(("kind", "width", "block_size"), [("Linear", 70, 32), ("Conv1D", 150, 16)])
def test_it_lowers_the_error_on_other_inputs_with_ordinary_mx_data(fmt, kind, width, block_size, device):
    layer = (nn.Linear(width, 24) if kind == "Linear" else transformers.Conv1D(24, width)).to(device)
    *batches, held_out = correlated(4, 100, width)
    plain, ours = twins(layer, batches, MXInferenceConfig(weight=fmt, block_size=block_size))
    assert gain(layer, (plain, ours), lambda model: model(held_out.to(device))) > 1.5
    assert repr(ours.weight) == repr(plain.weight) and not ours.weight.requires_grad
    data, scale = (part.movedim(ours.weight.axis, 1) for part in (ours.weight._data, ours.weight._scale))
    assert data.is_contiguous() and ours.weight._data.shape == plain.weight._data.shape
    values = oracle.dequantize(data.cpu(), scale.cpu(), fmt.value)
    assert not values[:, width:].any()
    oracle.assert_matmul(ours(held_out.to(device)), held_out.double() @ values[:, :width].T + layer.bias.detach().cpu())


def test_worked_example():
    """Two inputs are always equal, so only the sum of their weights counts. Alone, both 2.4s would become 2."""
    layer, x = nn.Linear(32, 1, bias=False), torch.eye(32)[1:]
    layer.weight.data, x[0, 0] = torch.tensor([[2.4, 2.4, 6.0] + [1.0] * 29]), 1
    quantize_(layer, FP4, calibration=[x.repeat(20, 1)])
    assert layer.weight.dequantize().tolist() == [[2, 3, 6] + [1] * 29]


def test_a_scale_may_clip_a_weight_whose_input_is_small():
    layer, x = nn.Linear(32, 1, bias=False), torch.eye(32)
    layer.weight.data, x[0, 0] = torch.tensor([[12.0] + [0.5] * 31]), 0
    quantize_(layer, FP4, calibration=[x.repeat(20, 1)])
    assert layer.weight.dequantize().tolist() == [[6] + [0.5] * 31]


def test_one_huge_token_does_not_drown_the_others():
    layer, (x, held_out) = nn.Linear(64, 32), correlated(2, 300, 64)
    x[0] *= 1e4
    assert gain(layer, twins(layer, [x]), lambda model: model(held_out)) > 2


@pytest.mark.parametrize("tokens", [8, 64, 200])
def test_too_few_tokens_warn_and_do_no_harm(tokens):
    layer, held_out = nn.Linear(256, 64), torch.randn(500, 256)
    with pytest.warns(UserWarning, match="fewer tokens than they have inputs"):
        assert gain(layer, twins(layer, [torch.randn(tokens, 256)]), lambda model: model(held_out)) > 0.9


def test_each_side_of_a_translation_model_has_its_own_mask(studied):
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=96, **sizes)).eval()
    ids, real = torch.randint(3, 96, (8, 12)), torch.arange(12).expand(8, 12)
    batch = {"input_ids": ids, "attention_mask": real < 10, "labels": ids.where(real < 9, -100)}
    encoded = model(**batch).encoder_last_hidden_state
    quantize_(model, FP4, calibration=[batch])
    cross = "decoder.block.0.layer.1.EncDecAttention"
    assert_sums(studied[f"{cross}.k"], encoded[:, :10])
    for name, length in (("encoder.block.0.layer.0.SelfAttention.q", 10), (f"{cross}.q", 9)):
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, args, name=name, length=length: assert_sums(studied[name], args[0][:, :length])
        )
    model(**batch)


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_each_layer_is_fed_by_the_quantized_ones_before_it(family, studied, monkeypatch):
    model, ids, runs = tiny(family).float().train(), torch.randint(96, (3, 2, 20)), []
    model.get_input_embeddings().register_forward_hook(lambda *_: runs.append(1))
    report = quantize_(model, FP4, calibration=iter(ids))
    assert len(runs) == len(ids), "the whole model runs once for each batch, and then only blocks"
    assert all(module.training for module in model.modules()) and model.config.use_cache
    assert [layer.name for layer in report.layers if layer.calibrated] == sorted(
        studied, key=[*dict(model.named_modules())].index
    )
    for name, hessian in studied.items():
        model.get_submodule(name).register_forward_pre_hook(lambda _, args, sums=hessian: assert_sums(sums, args[0]))
    model.eval()(ids.flatten(0, 1))


def test_a_later_layer_makes_up_for_an_earlier_one():
    """The second weight is exact in its format, so only correcting its inputs' error can lower the output's."""
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
    nn.init.eye_(model[1].weight)
    *batches, held_out = correlated(5, 200, 64)
    quantize_(first := copy.deepcopy(model), {"0": FP4}, calibration=batches)
    quantize_(both := copy.deepcopy(model), {"0": FP4, "1": MXInferenceConfig(weight="mxint8")}, calibration=batches)
    assert torch.equal(first[0].weight, both[0].weight)
    assert gain(model, (first, both), lambda each: each(held_out)) > 1.05


class Odd(nn.Module):
    """Its blocks write to their inputs, one of them runs twice or needs the model around it, and two layers are outside."""

    def __init__(self, trouble):
        super().__init__()
        self.last, self.first, self.trouble, self.state = nn.Linear(64, 32), nn.Linear(64, 64), trouble, {}
        self.blocks = nn.ModuleList(nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(64, 64)) for _ in range(2))
        if trouble == "raises":
            self.blocks[1].register_forward_hook(lambda _, args, out: out + self.state.pop("shift"))
        if trouble == "differs":
            self.blocks[1].register_forward_hook(lambda _, args, out: out + self.state.pop("shift", 0))

    def forward(self, x):
        x, self.state["shift"] = self.first(x), 5
        for block in [*self.blocks] * (2 if self.trouble == "twice" else 1):
            x = block(x)
            x *= 1.5
        return self.last(input=x)


@pytest.mark.parametrize("trouble", [None, "twice", "raises", "differs"])
def test_models_that_are_not_a_plain_chain(trouble, studied):
    torch.manual_seed(1)
    *batches, held_out = correlated(5, 100, 64)
    model, plain, ours = (torch.manual_seed(0) and Odd(trouble) for _ in range(3))
    quantize_(plain, FP4)
    assert all(layer.calibrated for layer in quantize_(ours, FP4, calibration=batches).layers)
    assert gain(model, (plain, ours), lambda each: each(held_out)) > 2
    ours.last.register_forward_pre_hook(
        lambda _, args, kwargs: assert_sums(studied["last"], kwargs["input"]), with_kwargs=True
    )
    ours(torch.cat(batches))


@pytest.mark.parametrize("form", ["dict", "tuple", "decoder", "torch"])
def test_padding_does_not_count(form, studied):
    mask = torch.arange(12) < torch.tensor([[12], [5], [8]])
    ids, results = torch.randint(3, 96, (3, 12)), []
    if form == "torch":
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 64), 2, enable_nested_tensor=False)
    elif form == "decoder":
        sizes = {"d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 2, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=96, **sizes))
    else:
        model = tiny("Llama").float()
    table = torch.randn(96, 64)
    for padded in (ids.where(mask, 0), ids.where(mask, 2)):
        decoder = {"decoder_input_ids": padded[:, :9], "decoder_attention_mask": mask[:, :9]}
        batch = {
            "dict": {"input_ids": padded, "attention_mask": mask.long()},
            "tuple": (padded, mask),
            "decoder": {"input_ids": padded, "attention_mask": mask, **decoder},
            "torch": {"src": table[padded.T], "src_key_padding_mask": ~mask},
        }[form]
        report = quantize_(each := copy.deepcopy(model), FP4, calibration=[batch])
        assert all(layer.calibrated or layer.skipped for layer in report.layers)
        results.append(each)
    assert same_bytes(*results)
    if form == "torch":
        assert_sums(studied["layers.0.self_attn.in_proj"], table[ids[mask]])


def test_attentions_output_projection_sees_the_mixed_values(studied):
    attention, x = nn.MultiheadAttention(64, 2), torch.randn(1, 90, 64)
    quantize_(attention, FP4, calibration=[(x, x, x)])
    # With one token in each sequence, attention passes the values on.
    assert_sums(studied["out_proj"], x @ attention.in_proj_weight.dequantize()[128:].T)


def test_activations_are_studied_as_they_are_cast(studied):
    x = torch.randn(50, 64)
    quantize_(layer := nn.Linear(64, 8), MXInferenceConfig(weight="mxfp4", activation="mxfp4"), calibration=[x])
    assert_sums(studied[""], oracle.round_trip(x, "mxfp4", "rne"))
    assert layer.weight._spec.activation == "mxfp4"


@pytest.mark.parametrize(
    "x", [torch.ones(1, 64), torch.ones(9, 64) * 1e15, torch.eye(64)[:3] * 1e-15], ids=["one", "huge", "tiny"]
)
def test_a_singular_hessian_gives_a_close_weight(x):
    layer = nn.Linear(64, 16, bias=False)
    layer.weight.data[0] = 0
    plain, ours = twins(layer, [x])
    assert (ours.weight.dequantize() - layer.weight).norm() < 0.3 * layer.weight.norm()
    assert gain(layer, (plain, ours), lambda model: model(x)) >= 1 and not ours.weight.dequantize()[0].any()


class Partly(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 64)
        self.used, self.unused, self.dead = (nn.Linear(64, 8) for _ in range(3))

    def forward(self, ids):
        return self.used(x := self.table(ids)) + self.dead(x * 0)


def test_what_no_batch_reaches_is_plainly_rounded_and_reported():
    model = Partly()
    with pytest.warns(UserWarning) as caught:
        report = quantize_(ours := copy.deepcopy(model), FP4, lambda *_: True, calibration=[torch.arange(9)])
    for name in ("table", "unused", "dead"):
        want = oracle.round_trip(getattr(model, name).weight, "mxfp4", "rne")
        oracle.assert_identical(getattr(ours, name).weight.dequantize(), want)
    assert_expected_inline(
        f"{report}\n{caught[0].message}",
        """\
layer   shape  format  bytes     SQNR
table   9x64   mxfp4     306  18.7 dB  plainly rounded
used    8x64   mxfp4     272  19.8 dB  calibrated
unused  8x64   mxfp4     272  20.3 dB  plainly rounded
dead    8x64   mxfp4     272  20.4 dB  plainly rounded
Quantized 4 of 4 layers: 8,448 -> 1,122 bytes.
The whole model: 8,544 -> 1,218 bytes, of which these stay dense:
  biases, norms and other vectors  96  8%  not matrices
these layers are plainly rounded, since no calibration batch called them with anything but zeros: unused, dead""",
    )


def test_bad_input_leaves_the_model_as_it_was():
    model, lines = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 8)), []
    model[2].register_forward_pre_hook(lambda _, args: args[0] / (args[0].abs() < 50))
    before, x = list(model.parameters()), torch.ones(2, 64)
    padding = {"input": x, "attention_mask": torch.zeros(1, 2)}
    cases = [[], x, "text", ["text"], [padding], [x, x * torch.nan], [x * 1000], [x[:, :5]], itertools.repeat(x)]
    for options in [
        *({"calibration": c} for c in cases),
        {"calibration_device": "cpu"},
        {"calibration": [x], "calibration_device": "meta"},
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError)) as error:
            quantize_(model, FP4, **options)
        lines.append(str(error.value).removeprefix("addmm: "))
        assert all(a is b for a, b in zip(before, model.parameters(), strict=True)) and model[1].training
        assert [len(part._forward_pre_hooks) + len(part._forward_hooks) for part in model] == [0, 0, 1]
    assert_expected_inline(
        "\n".join(lines),
        """\
calibration is empty; give at least one batch, and note that a generator serves only once
calibration takes batches, each a tensor, a tuple or a dict of the model's inputs, not a Tensor; put a single one in a list
calibration takes batches, each a tensor, a tuple or a dict of the model's inputs, not a str; tokenize the text first
batch 0 of calibration holds no tensor; a batch is a tensor, a tuple or a dict of the model's inputs, as from tokenizer(text, return_tensors="pt")
calibration holds only padding or empty tensors; give real inputs
the inputs of layer 0 hold NaN or Inf, or are too large to square; check the batches, and that the model runs on them in its dtype
quantize_ failed during calibration. The model is unchanged.
the inputs of layer 2 hold NaN or Inf, or are too large to square; check the batches, and that the model runs on them in its dtype
quantize_ failed during calibration. The model is unchanged.
mat1 and mat2 shapes cannot be multiplied (2x5 and 64x64)
The model failed on batch 0 of calibration, which should hold its arguments and no others.
quantize_ failed during calibration. The model is unchanged.
calibration has more than 65536 batches; a few hundred are plenty
calibration_device has no effect without calibration; give batches, or leave it out
the device 'meta' cannot be used (Tensor.item() cannot be called on meta tensors); name one such as 'cpu' or 'cuda'""",
    )


def test_the_result_is_repeatable_and_saves_like_any_other(tmp_path):
    model, ids = tiny("GPT2"), list(torch.randint(96, (2, 2, 16)))
    quantize_(first := copy.deepcopy(model), FP4, calibration=ids)
    with torch.inference_mode():
        quantize_(model, FP4, calibration=[each.clone() for each in ids])
    assert same_bytes(first, model)
    model.save_pretrained(tmp_path)
    assert_same(mx_tensor.from_pretrained(tmp_path), model)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_model_on_the_cpu_visits_the_gpu_a_block_at_a_time(dtype):
    model, ids = tiny("Llama", num_hidden_layers=6, tie_word_embeddings=False).to(dtype), torch.randint(96, (9, 4, 32))
    plain, ours, most = copy.deepcopy(model), copy.deepcopy(model), set()
    for block in ours.model.layers:
        block.mlp.register_forward_hook(lambda *_: most.add(sum(p.is_cuda for p in ours.parameters())))
    configs = {"lm_head": FP4, "*": FP4}
    quantize_(plain, configs)
    quantize_(ours, configs, calibration=list(ids[1:]), calibration_device="cuda")
    assert most == {len(list(ours.model.layers[0].parameters()))}
    assert {p.device.type for p in ours.parameters()} == {"cpu"}
    assert gain(model, (plain, ours), lambda each: each(ids[0]).logits) > 1.1
