"""What cannot be captured runs as it always did, and the report says why."""

import functools
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from tiny_decoders import REPLAYED, assert_as_ordinary, generate, prompt, tiny_decoder
from tiny_models import tiny, transformers
from torch import nn

from mx_tensor import optimize_for_generation_
from mx_tensor.integrations.transformers import internals
from mx_tensor.integrations.transformers.generation import engine
from mx_tensor.kernels.common.errors import CompileError


def test_the_report(graph_device):
    model = tiny_decoder("Llama", graph_device, num_hidden_layers=1)
    report = optimize_for_generation_(model)
    generate(model, prompt(model, 1), max_new_tokens=2)
    assert_expected_inline(
        str(report),
        """\
Done: each decoding step is one CUDA graph, captured by the first call with each batch size.
Done: 2 groups of projections with one input are one matmul each.
The last call replayed a CUDA graph.""",
    )


def test_a_cpu():
    model = tiny_decoder()
    report = optimize_for_generation_(model)
    assert_as_ordinary(model, report, prompt(model), "is on cpu")
    assert_expected_inline(
        str(report),
        """\
Not done: generate runs the ordinary way, because the model is on cpu, and CUDA graphs need a GPU.
The last call ran the ordinary way, because the model is on cpu, and CUDA graphs need a GPU.""",
    )


def test_an_unknown_architecture():
    model = tiny("GPT2").float()
    report = optimize_for_generation_(model)
    assert_as_ordinary(model, report, prompt(model), "GPT2LMHeadModel")
    assert_expected_inline(
        report.not_done[0],
        """generate runs the ordinary way, because GPT2LMHeadModel is not an architecture whose decoding step is known (those are LlamaForCausalLM, MistralForCausalLM, MixtralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM, Qwen3MoeForCausalLM, GptOssForCausalLM, Gemma3ForCausalLM, Gemma3ForConditionalGeneration)""",
    )


def test_what_does_not_generate_is_refused():
    with pytest.raises(TypeError) as error:
        optimize_for_generation_(nn.Linear(2, 2))
    assert_expected_inline(
        str(error.value),
        """optimize_for_generation_ takes a transformers model that has generate, not a Linear; load one with AutoModelForCausalLM, or pass a pipeline's .model""",
    )
    with pytest.raises(TypeError, match="compile must be True or False, not 'no'"):
        optimize_for_generation_(tiny("Llama"), "no")


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: 2 * out)


def replace_forward(model):
    model.model.norm.forward = lambda x: x


def subclass(model):
    model.model.layers[0].self_attn.o_proj.__class__ = Doubled


def add_a_member(model):
    model.model.layers[0].self_attn.v_norm = nn.Identity()


def drop_out(model):
    model.train().model.layers[0].self_attn.attention_dropout = 0.5


def attend_otherwise(model):
    transformers.AttentionInterface.register("values_only", lambda module, q, k, v, *_, **__: (q.transpose(1, 2), None))
    model.set_attn_implementation("values_only")


@pytest.mark.parametrize(
    "change, reason",
    [
        (hook, "model.layers.0.mlp has a forward hook"),
        (replace_forward, "model.norm has a forward of its own"),
        (subclass, "o_proj is a Doubled, which"),
        (add_a_member, "has a member that the architecture does not: v_norm"),
        (drop_out, "call model.eval()"),
        (attend_otherwise, "an attention implementation of its own"),
        (lambda model: model.double(), "float64"),
        (lambda model: setattr(model.config, "is_causal", False), "not causal"),
    ],
)
def test_a_model_that_was_changed_afterwards(graph_device, change, reason):
    model = tiny_decoder("Llama", graph_device, quantization=None)
    report = optimize_for_generation_(model)
    change(model)
    assert_as_ordinary(model, report, prompt(model), reason)


@pytest.mark.parametrize(
    "family, place",
    [
        ("Llama", "llama.modeling_llama.LlamaRMSNorm.forward"),
        ("Llama", "llama.modeling_llama.LlamaForCausalLM.forward"),
        ("Llama", "llama.modeling_llama.apply_rotary_pos_emb"),
        ("Gemma3", "gemma3.modeling_gemma3.Gemma3Model.forward"),
        ("GptOss", "gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate"),
    ],
)
def test_patched_code(graph_device, monkeypatch, family, place):
    model, original = tiny_decoder(family, graph_device), pkgutil.resolve_name(f"transformers.models.{place}")
    monkeypatch.setattr(f"transformers.models.{place}", functools.wraps(original)(lambda *a, **k: original(*a, **k)))
    reason = ".".join(place.split(".")[-2:]) + " has been patched"
    assert_as_ordinary(model, optimize_for_generation_(model), prompt(model), reason)


@pytest.mark.parametrize(
    "registry, name", [("ALL_ATTENTION_FUNCTIONS", "sdpa"), ("ALL_EXPERTS_FUNCTIONS", "batched_mm")]
)
def test_a_replaced_implementation(graph_device, registry, name):
    model, registry = tiny_decoder("Mixtral", graph_device, quantization=None), getattr(internals, registry)
    model.set_experts_implementation("batched_mm")
    original = registry[name]
    registry[name] = lambda *args, **kwargs: original(*args, **kwargs)
    try:
        assert_as_ordinary(model, optimize_for_generation_(model), prompt(model), "of its own")
    finally:
        del registry[name]


class FasterNorm(nn.Module):
    def forward(self, hidden_states):
        return nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


def test_a_kernel_from_the_hub_does_not_count_until_it_is_replaced(graph_device):
    kernels = pytest.importorskip("kernels", "0.19")

    class Repository:
        load = staticmethod(lambda: FasterNorm)

    model = tiny_decoder("Llama", graph_device, num_hidden_layers=1)
    with kernels.use_kernel_mapping({"RMSNorm": {graph_device: Repository()}}, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device=graph_device)
    assert model.model.norm.forward.__func__ is FasterNorm.forward
    report = optimize_for_generation_(model)
    assert_as_ordinary(model, report, prompt(model, 1), REPLAYED, max_new_tokens=2)
    replace_forward(model)
    assert_as_ordinary(model, report, prompt(model, 1), "has a forward of its own")


def test_a_rotary_embedding_that_grows(graph_device):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny_decoder("Llama", graph_device, rope_parameters=rope, max_position_embeddings=8)
    assert_as_ordinary(model, optimize_for_generation_(model), prompt(model), "changes with the length")


def test_offloading(graph_device):
    accelerate = pytest.importorskip("accelerate")
    model = tiny_decoder("Llama", graph_device, quantization=None)
    inputs = prompt(model)
    accelerate.cpu_offload(model.model.layers[1], torch.device(graph_device))
    report = optimize_for_generation_(model)
    assert_as_ordinary(model, report, inputs, "offloaded")
    accelerate.hooks.remove_hook_from_module(model.model.layers[1], recurse=True)
    assert_as_ordinary(model, report, inputs, REPLAYED, max_new_tokens=2)


@pytest.mark.gpu
def test_experts_that_are_multiplied_one_at_a_time():
    model = tiny_decoder("GptOss", "cuda")
    assert_as_ordinary(model, optimize_for_generation_(model), prompt(model), "one at a time")


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"num_beams": 2}, "only greedy search and sampling"),
        ({"prompt_lookup_num_tokens": 2}, "only greedy search and sampling"),
        ({"use_cache": False}, "uses no cache"),
        ({"cache_implementation": "static"}, "is a StaticCache"),
        ({"output_hidden_states": True}, "hidden states"),
        ({"max_new_tokens": 1}, "its first token"),
    ],
)
def test_a_call(graph_device, options, reason):
    model = tiny_decoder("Llama", graph_device)
    inputs = prompt(model, 1)
    with torch.compiler.set_stance("force_eager"):
        want = generate(model, inputs, **options)
        report = optimize_for_generation_(model)
        assert torch.equal(generate(model, inputs, **options).sequences, want.sequences)
    assert reason in report.last_call


def test_the_hooks_that_transformers_leaves_do_not_count_but_autocast_does(graph_device):
    model = tiny_decoder("Llama", graph_device, num_hidden_layers=1)
    inputs, report = prompt(model, 1), optimize_for_generation_(model)
    model(**inputs, output_hidden_states=True)
    model.enable_input_require_grads()
    assert_as_ordinary(model, report, inputs, REPLAYED, max_new_tokens=2)
    with torch.autocast(graph_device):
        assert_as_ordinary(model, report, inputs, "autocast")


def test_a_step_that_triton_refuses_warns_once(graph_device, monkeypatch):
    def refuse(*_):
        raise CompileError("no such instruction")

    monkeypatch.setattr(engine, "decode", refuse)
    model = tiny_decoder("Mistral", graph_device)
    report = optimize_for_generation_(model)
    with pytest.warns(UserWarning, match="generate runs the ordinary way") as caught:
        for _ in range(2):
            assert_as_ordinary(model, report, prompt(model), "could not be captured (no such instruction)")
    assert sum("ordinary way" in str(warning.message) for warning in caught) == 1


@pytest.mark.gpu
def test_the_gpu_works_on_after_a_capture_that_cuda_gave_up():
    script = """
import torch
from tiny_decoders import assert_as_ordinary, prompt, tiny_decoder
from mx_tensor import optimize_for_generation_
from mx_tensor.integrations.transformers.generation import engine

model, decode = tiny_decoder("Llama", "cuda"), engine.decode
report = optimize_for_generation_(model)
assert_as_ordinary(model, report, prompt(model, 1))
engine.decode = lambda *args: (logits := decode(*args)) + logits.max().item()
assert_as_ordinary(model, report, prompt(model, 2), "could not be captured", do_sample=True)
torch.cuda.empty_cache()
torch.ones(1).pin_memory()
engine.decode = decode
for batch in (1, 3):
    assert_as_ordinary(model, report, prompt(model, batch), do_sample=True)
"""
    tests = Path(__file__).parents[3]
    paths = f"import sys; sys.path += {[str(tests), str(tests.parent)]}"
    subprocess.run([sys.executable, "-c", paths + script], check=True)
