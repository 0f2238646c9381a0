import copy
import io

import oracle
import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

from mx_tensor import MXInferenceConfig, MXQATConfig, MXTensor, MXTrainingConfig, dequantize_, quantize_

Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D
EXACT = MXTrainingConfig(high_precision=["output", "input_gradient", "weight_gradient"])


class Named(nn.Linear):
    pass


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ByMatmul(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Converting(nn.Linear):
    def forward(self, x):
        return F.linear(x, weight=self.weight.to(x.dtype), bias=self.bias)


class DoubledConv1D(Conv1D):
    def forward(self, x):
        return 2 * super().forward(x)


class Masked(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tril(), self.bias)


class TwoInputs(nn.Linear):
    def forward(self, x, y):
        return super().forward(x) + y


def times(left, right):
    left, right = (oracle.round_trip(t, "mxfp8_e4m3", "rceil").double() for t in (left, right))
    return left @ right.T


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("kind", [Named, Doubled, ByMatmul, Converting, Conv1D, DoubledConv1D])
def test_each_kind_of_layer_trains_in_mx(kind, device):
    is_conv1d, factor = issubclass(kind, Conv1D), 2 if "Doubled" in kind.__name__ else 1
    layer = (kind(45, 70) if is_conv1d else kind(70, 45)).to(device)
    nn.init.normal_(layer.bias, std=0.1)
    weight, x, grad = layer.weight, torch.randn(37, 70, device=device), torch.randn(37, 45, device=device)
    assert quantize_(layer, MXTrainingConfig()).layers[0].prepared_for == "training"
    assert isinstance(layer, kind) and layer.weight is weight and layer.mx_recipe.weight.format == "mxfp8_e4m3"

    w = weight.T if is_conv1d else weight
    want = times(x, w) + layer.bias.detach().cpu(), times(grad, w.T), times(grad.T, x.T)
    torch.compiler.reset()
    for each in (
        layer,
        copy.deepcopy(layer),
        pickled(layer),
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
    ):
        out = each(x.requires_grad_())
        x_grad, weight_grad = torch.autograd.grad(out, (x, each.weight), grad)
        for ours, theirs in zip((out, x_grad, weight_grad.T if is_conv1d else weight_grad), want, strict=True):
            oracle.assert_matmul(ours, factor * theirs)

    dequantize_(layer)
    assert type(layer) is kind and not hasattr(layer, "mx_recipe")
    torch.testing.assert_close(layer(x), factor * F.linear(x, w, layer.bias))


def test_a_forward_that_leaves_mx_later_raises():
    class Sometimes(nn.Linear):
        def forward(self, x):
            return super().forward(x) if len(x) > 1 else torch.einsum("mk,nk->mn", x, self.weight)

    quantize_(layer := Sometimes(32, 8), MXTrainingConfig())
    with pytest.raises(RuntimeError, match="not in MX; leave the layer out"):
        layer(torch.ones(1, 32))


@pytest.mark.parametrize("options", [{"batch_first": True}, {"kdim": 40, "vdim": 24, "add_bias_kv": True}], ids=str)
def test_attention_keeps_its_behaviour(options):
    plain = nn.MultiheadAttention(64, 2, **options)
    nn.init.normal_(plain.in_proj_bias)
    quantize_(ours := copy.deepcopy(plain), EXACT)
    q, k, v = (torch.randn(5, 5, width) for width in (64, plain.kdim, plain.vdim))
    masks = {"key_padding_mask": torch.eye(5).bool(), "attn_mask": torch.eye(5).bool().roll(1, 0)}
    for inputs in [(q, k, v)] + [(q, q, q), (q, k, k)] * (plain.kdim == 64):
        for settings in (masks, {"need_weights": False}, {"average_attn_weights": False}):
            torch.testing.assert_close(pickled(ours)(*inputs, **settings), plain(*inputs, **settings))
    dequantize_(ours)
    assert [type(m) for m in ours.modules()] == [type(m) for m in plain.modules()]


def test_attention_projects_in_mx(device):
    attention, x = nn.MultiheadAttention(64, 2, device=device), torch.randn(1, 40, 64, device=device)
    quantize_(attention, MXTrainingConfig())
    # With one token in each sequence, attention passes the values on.
    values = times(x[0], attention.in_proj_weight[128:]).float()
    grad = torch.randn(40, 64, device=device)
    values_grad = times(grad, attention.out_proj.weight.T).float()
    for each in (attention, torch.compile(attention, fullgraph=True, backend="aot_eager")):
        out = each(x, x, x)[0][0]
        in_grad, out_grad = torch.autograd.grad(out, (attention.in_proj_weight, attention.out_proj.weight), grad)
        want = times(values, attention.out_proj.weight), times(values_grad.T, x[0].T), times(grad.T, values.T)
        for ours, theirs in zip((out, in_grad[128:], out_grad), want, strict=True):
            # A value that rounds the other way in the second cast costs more than one product's error; no MX, 0.04.
            assert (ours.cpu() - theirs).norm() < 0.01 * theirs.norm()


def test_patterns_mix_configs_and_a_second_call_changes_them():
    model = nn.ModuleDict({name: nn.Linear(64, 8) for name in ("trains", "aware", "packed", "plain")})
    model.update({"conv": Conv1D(8, 64), "masked": Masked(64, 8), "two": TwoInputs(64, 8)})
    aware = MXQATConfig(weight="mxfp4", activation="mxfp8")
    configs = {"aware": aware, "conv": aware, "packed": MXInferenceConfig(), "plain": None, "*": MXTrainingConfig()}
    first = quantize_(model, configs)
    assert [isinstance(layer.weight, MXTensor) for layer in model.values()] == [False, False, True, *[False] * 4]
    assert [hasattr(layer, "mx_recipe") for layer in model.values()] == [True, *[False] * 6]
    lines = [first, model.conv, quantize_(model, {"trains": aware, "aware": EXACT, "packed": EXACT}).layers[2].skipped]
    assert model.aware.mx_recipe.high_precision and not hasattr(model.trains, "mx_recipe")
    assert_expected_inline(
        "\n".join(map(str, [*lines, model.trains])),
        """\
layer   shape  format      bytes     SQNR
trains  8x64   mxfp8_e4m3  2,048        -  for training; too small to gain speed
aware   8x64   mxfp4       2,048        -  for QAT
packed  8x64   mxfp8_e4m3    528  33.1 dB
plain   8x64   -           2,048        -  skipped: the pattern 'plain' leaves it
conv    64x8   mxfp4       2,048        -  for QAT
masked  8x64   -           2,048        -  skipped: its own forward does not simply multiply by its weight
two     8x64   -           2,048        -  skipped: its own forward could not be checked on a meta input (TypeError)
Quantized 1 of 7 layers: 14,336 -> 12,816 bytes.
Prepared 1 of 7 layers for training; their weights stay as they are.
Prepared 2 of 7 layers for QAT; their weights stay as they are.
Casting costs more time than it saves in 1 of them; filter_fn can leave those out.
The whole model: 14,560 -> 13,040 bytes, of which these stay dense:
  prepared layers                  6,144  47%  they train
  skipped layers                   6,144  47%  see the table
  biases, norms and other vectors    224   2%  not matrices
MXTrainingConv1D(nf=8, nx=64, qat, weight=mxfp4/rne, activation=mxfp8_e4m3/rceil)
already mxfp8_e4m3, and so frozen; call dequantize_ first to train it
MXTrainingLinear(in_features=64, out_features=8, bias=True, qat, weight=mxfp4/rne, activation=mxfp8_e4m3/rceil)""",
    )


def test_layers_that_others_have_wrapped():
    hooks = pytest.importorskip("accelerate.hooks")
    layer, x = nn.Linear(64, 8, bias=False), torch.randn(4, 64)
    hooks.add_hook_to_module(layer, hooks.ModelHook())
    quantize_(layer, MXTrainingConfig())
    oracle.assert_matmul(layer(x), times(x, layer.weight))
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
    dequantize_(layer)
    assert type(layer).__name__ == "ParametrizedLinear"
    assert torch.equal(layer(x), F.linear(x, layer.parametrizations.weight.original.tanh()))


def test_parameters_and_optimizers_carry_over():
    def step(model, optimizer):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    model, x = nn.Sequential(nn.Linear(3, 40), nn.ReLU(inplace=True), nn.Linear(40, 8)), torch.randn(9, 3)
    resumed, parameters, optimizer = (
        copy.deepcopy(model),
        dict(model.named_parameters()),
        torch.optim.Adam(model.parameters()),
    )
    for each in (model, resumed):
        quantize_(each, MXTrainingConfig())
    assert all(p is parameters[name] for name, p in model.named_parameters())
    step(model, optimizer)
    resumed.load_state_dict(model.state_dict())
    (other := torch.optim.Adam(resumed.parameters())).load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(model, optimizer)
    step(resumed, other)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)

    dequantize_(model)
    quantize_(resumed, MXInferenceConfig())
    assert [type(each[2]) for each in (model, resumed)] == [nn.Linear] * 2
    assert model[2].weight is parameters["2.weight"]


@pytest.mark.parametrize(("rounding", "mean"), [(None, 6.75), ("rne", 6)])
def test_a_stochastic_operand_is_not_clipped_by_default(rounding, mean, device):
    """fp4's usual rounding gives a block of 6.75 the scale 1, and so the value 6."""
    layer = nn.Linear(32, 32, bias=False, device=device)
    nn.init.eye_(layer.weight)
    quantize_(layer, MXTrainingConfig(activation="mxfp4", gradient="mxfp4", stochastic="activation", rounding=rounding))
    x = torch.full((256, 32), 6.75, device=device, requires_grad=True)
    (out := layer(x)).backward(x.detach())
    assert out.mean().item() == pytest.approx(mean, abs=0.05) and (x.grad == 6).all()


def test_report_repr_and_bad_configs():
    model = nn.ModuleDict({"block": nn.TransformerEncoderLayer(64, 2, 32), "lm_head": nn.Linear(64, 2)})
    lines = [str(quantize_(model, MXTrainingConfig(high_precision="weight_gradient"))), repr(model.block.linear1)]
    assert not model.block.activation_relu_or_gelu
    for fields in ({"high_precision": ["wgrad"]}, {"gradient_rounding": "up"}):
        with pytest.raises(ValueError) as error:
            MXTrainingConfig(**fields)
        lines.append(str(error.value))
    assert_expected_inline(
        "\n".join(lines),
        """\
layer                     shape   format       bytes  SQNR
block.self_attn.in_proj   192x64  mxfp8_e4m3  49,152     -  for training; too small to gain speed
block.self_attn.out_proj  64x64   mxfp8_e4m3  16,384     -  for training; too small to gain speed
block.linear1             32x64   mxfp8_e4m3   8,192     -  for training; too small to gain speed
block.linear2             64x32   mxfp8_e4m3   8,192     -  for training; too small to gain speed
lm_head                   2x64    -              512     -  skipped: the output head
Prepared 4 of 5 layers for training; their weights stay as they are.
Casting costs more time than it saves in 4 of them; filter_fn can leave those out.
MXTrainingLinear(in_features=64, out_features=32, bias=True, activation=mxfp8_e4m3/rceil, weight=mxfp8_e4m3/rceil, gradient=mxfp8_e4m3/rceil, high_precision=('weight_gradient',))
unknown matmul 'wgrad' in high_precision; use output, input_gradient, weight_gradient
unknown rounding 'up'; use one of floor, ceil, rne (or even), rceil""",
    )


@pytest.mark.parametrize("config", [MXTrainingConfig(), MXQATConfig()])
@pytest.mark.parametrize("shape", [(64,), (3, 64), (2, 3, 64)])
def test_an_output_may_be_written_to_without_losing_its_hooks(config, shape, device):
    layer, seen = nn.Linear(64, 32, device=device), []
    quantize_(layer, config)
    out = layer(torch.randn(shape, device=device))
    out.register_hook(seen.append)
    out.mul_(2).sum().backward()
    assert [gradient.unique().tolist() for gradient in seen] == [[2]]
