"""transformers' experts in MX training and in QAT. test_grouped_matmuls.py has the numerics of one projection."""

import copy
import functools
import pickle

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from tiny_experts import TOKENS, assert_near, logits, packed_names, tiny_moe
from torch.utils.checkpoint import checkpoint

from mx_tensor import MXInferenceConfig, MXQATConfig, MXTrainingConfig, dequantize_, quantize_
from mx_tensor.integrations.transformers.generation import survey

FP4 = {"weight": "mxfp4", "activation": "mxfp8"}
ROTATED = FP4 | {"hadamard": 32}
CONFIGS = {"training": MXTrainingConfig(), "qat": MXQATConfig(weight="nvfp4", activation="nvfp4")}
both_configs = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def experts_of(family, config=None, device="cpu", dtype=torch.float32):
    model = tiny_moe(family, dtype, **{} if family == "NemotronH" else {"num_hidden_layers": 1})
    experts = next(module for name, module in model.named_modules() if name.endswith(".experts")).to(device)
    if config is not None:
        quantize_(experts, config)
    return experts


def routed(device="cpu", dtype=torch.float32, tokens=50):
    """No token goes to expert 1, and the first has only one expert."""
    chosen, shares = torch.tensor([0, 2, 3])[torch.rand(tokens, 3).topk(2).indices], torch.rand(tokens, 2)
    chosen[0, 1], shares[0, 1] = 4, 0
    return torch.randn(tokens, 64).to(device, dtype), chosen.to(device), shares.to(device, dtype)


def step(run, experts, x, chosen, shares):
    x, shares = x.detach().requires_grad_(), shares.detach().requires_grad_()
    out = run(x, chosen, shares)
    grad = torch.arange(out.numel(), device=out.device).view_as(out).sin().to(out.dtype)
    x_grad, shares_grad, *others = torch.autograd.grad(out, [x, shares, *experts.parameters()], grad)
    return out.detach(), x_grad, shares_grad[1:], *others


class OracleLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return OracleLinear.product(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return OracleLinear.product(grad, weight.T), OracleLinear.product(grad.T, x.T)

    @staticmethod
    def product(a, b):
        return oracle.round_trip(a, "mxfp8_e4m3", "rceil") @ oracle.round_trip(b, "mxfp8_e4m3", "rceil").T


def one_expert_at_a_time(experts, in_mx, x, chosen, shares):
    def project(rows, name, e):
        weight = getattr(experts, name)[e].T if experts.is_transposed else getattr(experts, name)[e]
        rows = OracleLinear.apply(rows, weight) if name in in_mx else rows @ weight.T
        return rows + getattr(experts, f"{name}_bias")[e] if experts.has_bias else rows

    out = torch.zeros_like(x)
    for e in (0, 2, 3):
        token, slot = (chosen == e).nonzero().T
        rows = project(x[token], "gate_up_proj" if experts.has_gate else "up_proj", e)
        rows = project(experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows), "down_proj", e)
        out = out.index_add(0, token, rows * shares[token, slot, None])
    return out


@pytest.mark.parametrize(
    ("family", "in_mx"),
    [("GptOss", ["gate_up_proj", "down_proj"]), ("NemotronH", ["up_proj", "down_proj"]), ("Mixtral", ["down_proj"])],
)
def test_outputs_and_gradients_are_those_of_a_layer_for_each_expert(family, in_mx):
    experts = experts_of(family, dict.fromkeys(in_mx, MXTrainingConfig()), dtype=torch.float64)
    inputs = routed(dtype=torch.float64)
    want = step(functools.partial(one_expert_at_a_time, experts, in_mx), experts, *inputs)
    torch.testing.assert_close(step(experts, experts, *inputs), want, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("family", ["GptOss", "Mixtral"])
@pytest.mark.parametrize(
    "fields",
    [
        FP4,
        {"weight": "nvfp4", "activation": "nvfp4"},
        {"weight": "nvfp4"},
        ROTATED,
        {"weight": "mxfp4", "hadamard": 16},
    ],
    ids=str,
)
def test_qat_gives_the_bits_of_the_packed_experts(family, fields, device):
    experts, inputs = experts_of(family, MXQATConfig(**fields), device, torch.bfloat16), routed(device, torch.bfloat16)
    with torch.no_grad():
        experts.down_proj[2] *= 37  # Each expert has a tensor scale of its own.
    aware = experts(*inputs)
    quantize_(experts, MXInferenceConfig(**fields))
    assert "MXTraining" not in type(experts).__name__
    oracle.assert_identical(aware, experts(*inputs))


@both_configs
def test_autocast_casts_float32_weights_and_saves_no_copy_of_them(config, device):
    experts, saved = experts_of("GptOss", config, device, torch.bfloat16), []
    inputs = routed(device, torch.bfloat16)
    want = step(experts, experts, *inputs)
    experts.float()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        got = step(torch.autocast(device, torch.bfloat16)(experts.forward), experts, *inputs)
    assert [t.dtype for t in got[3:]] == [torch.float32] * 4
    for ours, theirs in zip(got, want, strict=True):
        assert_near(ours, theirs)
    stacks = [t.data_ptr() for t in saved if t.ndim == 3 and len(t) == 4 and t.numel() > 4]
    assert stacks == [experts.gate_up_proj.data_ptr(), experts.down_proj.data_ptr()]


def test_qat_saves_no_rotated_copy_of_a_stack():
    experts, saved = experts_of("GptOss", MXQATConfig(**ROTATED)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        step(experts, experts, *routed())
    stacks = [t.data_ptr() for t in saved if t.ndim == 3 and len(t) == 4]
    assert stacks == [experts.gate_up_proj.data_ptr(), experts.down_proj.data_ptr()]


@both_configs
def test_compiled_with_any_number_of_tokens(config, device):
    # On a GPU, the default recipe's route needs 16 bits.
    dtype, backend = (torch.bfloat16, "inductor") if device == "cuda" else (torch.float32, "aot_eager")
    family = "GptOss" if config is CONFIGS["qat"] else "Mixtral"
    experts = experts_of(family, config, device, dtype)
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, dynamic=device == "cuda", backend=backend)
    for tokens in (50, 170)[: 2 if device == "cuda" else 1]:
        inputs = routed(device, dtype, tokens)
        for ours, theirs in zip(*(step(run, experts, *inputs) for run in (compiled, experts)), strict=True):
            # Fused, the gate rounds otherwise, and the next cast shows it.
            assert_near(ours, theirs, 0.08 if device == "cuda" else 1e-5)


@pytest.mark.parametrize("config", [MXTrainingConfig(stochastic=True), CONFIGS["qat"]], ids=CONFIGS)
def test_a_checkpoint_repeats_its_forward(config):
    experts, inputs, results = experts_of("GptOss", config), routed(), []
    for run in (experts, functools.partial(checkpoint, experts, use_reentrant=False)):
        torch.manual_seed(1)
        results.append(step(run, experts, *inputs))
    assert all(map(torch.equal, *results))


@pytest.mark.gpu
@pytest.mark.parametrize("config", [*CONFIGS.values(), MXTrainingConfig(gradient="mxfp8_e5m2")], ids=[*CONFIGS, "e5m2"])
@pytest.mark.parametrize("family", ["GptOss", "Mixtral"])
def test_a_step_is_captured_in_a_cuda_graph(family, config):
    """So the host reads nothing. The replay has another routing, and a CPU gives what to expect."""
    on_cpu = experts_of(family, config, dtype=torch.bfloat16)
    experts, inputs, graph = copy.deepcopy(on_cpu).cuda(), routed("cuda", torch.bfloat16), torch.cuda.CUDAGraph()
    step(experts, experts, *inputs)
    with torch.cuda.graph(graph):
        got = step(experts, experts, *inputs)
    for t, new in zip(inputs, others := routed(dtype=torch.bfloat16), strict=True):
        t.copy_(new)
    graph.replay()
    for ours, eager, theirs in zip(got, step(experts, experts, *inputs), step(on_cpu, on_cpu, *others), strict=True):
        assert torch.equal(ours, eager)
        assert_near(ours.cpu(), theirs, 0.1 if config is CONFIGS["qat"] else 0.03)


@both_configs
def test_no_tokens(config):
    experts = experts_of("GptOss", config)
    out, *grads = step(experts, experts, torch.ones(0, 64), torch.ones(0, 2).long(), torch.ones(0, 2))
    assert out.shape == (0, 64) and not any(grad.any() for grad in grads)


def test_the_report_printing_and_the_way_back():
    model = tiny_moe("Mixtral", num_hidden_layers=1)
    experts, parameters, before = model.model.layers[0].mlp.experts, list(model.parameters()), logits(model)
    kind, configs = type(experts), {"*.gate_up_proj": MXTrainingConfig(), "*.down_proj": MXQATConfig(**FP4)}
    lines = [line for line in repr(quantize_(model, configs)).splitlines() if "skipped" not in line]
    assert_expected_inline(
        "\n".join(lines),
        """\
layer                                    shape     format        bytes  SQNR
model.layers.0.mlp.experts.gate_up_proj  4x192x64  mxfp8_e4m3  196,608     -  for training; too small to gain speed
model.layers.0.mlp.experts.down_proj     4x64x96   mxfp4        98,304     -  for QAT
Prepared 1 of 8 layers for training; their weights stay as they are.
Prepared 1 of 8 layers for QAT; their weights stay as they are.
Casting costs more time than it saves in 1 of them; filter_fn can leave those out.""",
    )
    assert_expected_inline(
        repr(experts),
        """\
MXTrainingMixtralExperts(
  gate_up_proj: activation=mxfp8_e4m3/rceil, weight=mxfp8_e4m3/rceil, gradient=mxfp8_e4m3/rceil
  down_proj: qat, weight=mxfp4/rne, activation=mxfp8_e4m3/rceil
  (act_fn): SiLUActivation()
)""",
    )
    assert survey._why_unknown("experts", experts, kind.__module__)
    model.set_experts_implementation("eager")
    assert not torch.allclose(during := logits(model), before, atol=1e-3)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), during)
    dequantize_(model)
    assert type(experts) is kind and not hasattr(experts, "mx_projection_recipes")
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_near(logits(model), before, 1e-5)


def test_one_stack_trains_beside_a_packed_one():
    experts, inputs = experts_of("GptOss", MXQATConfig(**FP4)), routed()
    aware = experts(*inputs)
    quantize_(experts, {"gate_up_proj": MXInferenceConfig(**FP4)})
    assert list(experts.mx_projection_recipes) == ["down_proj"]
    (out := experts(*inputs)).sum().backward()
    assert torch.equal(out, aware)
    assert experts.down_proj.grad.any() and experts.gate_up_proj_bias.grad.any()


def test_a_model_is_calibrated_and_packed_after_qat():
    quantize_(model := tiny_moe("Mixtral", num_hidden_layers=1), {"*.experts": MXQATConfig(weight="mxfp4")})
    with pytest.warns(UserWarning, match="calibration does little"):
        report = quantize_(model, {"*.experts": MXInferenceConfig(weight="mxfp4")}, calibration=[TOKENS])
    assert sum(bool(layer.calibrated) for layer in report.layers) == len(packed_names(model)) == 2
    assert "MXTraining" not in repr(model)


def test_experts_with_a_custom_forward_are_skipped():
    experts = experts_of("Mixtral")
    experts.__class__ = type("Doubled", (type(experts),), {"forward": lambda self, x, *_: 2 * x})
    [reason] = {layer.skipped for layer in quantize_(experts, MXTrainingConfig()).layers}
    assert_expected_inline(reason, """its experts have a custom forward""")


def test_an_input_of_the_wrong_width():
    x, *routing = routed()
    with pytest.raises(RuntimeError) as error:
        experts_of("GptOss", MXTrainingConfig())(x[:, :40], *routing)
    assert_expected_inline(str(error.value), """shapes cannot be multiplied: the layer takes 64 features, not 40""")


def test_the_loss_follows_that_of_bf16():
    """Only the experts train, to imitate others, so that the loss falls by their gradients alone."""
    teacher, dense, curves = experts_of("Qwen3Moe"), experts_of("Qwen3Moe"), []
    dense.config._experts_implementation = teacher.config._experts_implementation = "eager"
    quantize_(mx := copy.deepcopy(dense), MXTrainingConfig())
    batches = [(torch.randn(128, 64), torch.rand(128, 4).topk(2).indices, torch.rand(128, 2)) for _ in range(40)]
    targets = [teacher(*batch).detach() for batch in batches]
    for student in (dense, mx):
        optimizer, losses = torch.optim.Adam(student.parameters(), 1e-2), []
        for batch, target in zip(batches, targets, strict=True):
            with torch.autocast("cpu", torch.bfloat16):
                losses.append(loss := (student(*batch) - target).square().mean())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        curves.append(torch.stack(losses).detach().view(8, 5).mean(1))
    assert curves[0][-1] < 0.7 * curves[0][0] and not torch.equal(*curves)
    torch.testing.assert_close(*curves, rtol=0.02, atol=0)
