"""A function in the place of batches. Each must give what the batches that it stands for give."""

import copy

import pytest
import torch
from expecttest import assert_expected_inline
from tiny_models import tiny, transformers
from torch import nn

from mx_tensor import MXInferenceConfig, compare, quantize_, sensitivity

pytestmark = pytest.mark.filterwarnings("ignore:calibration does little", "error:the mask does not fit")
FP4 = MXInferenceConfig(weight="mxfp4")


def calibrated(model, samples):
    report = quantize_(model := copy.deepcopy(model), FP4, calibration=samples)
    assert all(layer.calibrated or layer.skipped for layer in report.layers)
    assert not any({"forward", "generate"} & vars(m).keys() or m._forward_hooks for m in model.modules())
    return [p.tolist() for p in model.parameters()]


def effects(model, samples):
    return [layer.effect for layer in sensitivity(model, samples, "mxfp4").layers]


@pytest.fixture
def llama():
    return tiny("Llama", num_hidden_layers=1, eos_token_id=None, initializer_range=0.2).float()


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "use_cache": True}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 2}],
    ids=lambda options: next(iter(options)),
)
def test_a_generation_runs_once_and_counts_as_its_whole_sequence(llama, options):
    prompt, made = torch.randint(96, (1, 5)), []

    def generate(model):
        made.append(model.generate(prompt, max_new_tokens=8, **options))

    assert calibrated(llama, generate) == calibrated(llama, [made[0][:, :-1]])
    assert effects(llama, generate) == effects(llama, [made[1][:, :-1]])
    assert len(made) == 2


def test_padding_before_a_prompt_and_after_its_end_does_not_count(llama):
    mask = torch.arange(5) >= torch.tensor([[0], [2]])
    inputs = {"input_ids": torch.randint(96, (2, 5)), "attention_mask": mask.long(), "max_new_tokens": 6}
    llama.generation_config.eos_token_id = llama.generate(**inputs)[0, 6].item()
    made = llama.generate(**inputs)
    quantize_(packed := copy.deepcopy(llama), FP4)
    got, want = (compare(packed, llama, x) for x in (lambda m: m.generate(**inputs), [made[:1, :6], made[1:, 2:-1]]))
    assert got.count == want.count == 14 and got.value == pytest.approx(want.value, rel=1e-3)


def test_a_loop_with_its_own_cache_gives_each_token_its_context(llama):
    ids = torch.randint(96, (8, 6))

    def loop(model):
        cache = None
        for part in ids.split(2, 1):
            cache = model(part, past_key_values=cache).past_key_values

    name, seen = "model.layers.0.self_attn.o_proj", []
    llama.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0]), prepend=True)
    loop(llama)
    quantize_(llama, {name: FP4}, calibration=loop)
    assert len(seen) > 9 and all(any(torch.equal(x, first) for first in seen[:3]) for x in seen[3:])


@pytest.mark.parametrize("beams", [1, 3])
def test_whisper_s_encoder_and_decoder_are_one_call(beams):
    sizes = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 1), ("attention_heads", 1), ("ffn_dim", 32))
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    config = transformers.WhisperConfig(
        vocab_size=96, d_model=32, max_source_positions=20, begin_suppress_tokens=None, **sizes, **tokens
    )
    model, audio, steps = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(2, 80, 40), []
    model.model.decoder.embed_tokens.register_forward_pre_hook(lambda _, args: steps.append(args[0]))

    def transcribe(model):
        mask = (torch.arange(40) < 30).expand(2, -1)
        model.generate(audio, attention_mask=mask, min_new_tokens=5, max_new_tokens=5, num_beams=beams)

    got = calibrated(model, transcribe)
    ids = next(ids for ids in steps if ids.shape[1] == 5)[::beams]
    batches = [{"input_features": audio, "decoder_input_ids": ids}]
    assert got == calibrated(model, batches) and effects(model, transcribe) == effects(model, batches)


def test_a_diffusion_pipeline_that_holds_the_model():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.FluxTransformer2DModel(1, 4, None, 1, 1, 16, 2, 32, 32, axes_dims_rope=(4, 4, 8)).eval()
    pipeline = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), None, None, None, None, None, model)
    prompt = {"prompt_embeds": torch.randn(1, 4, 32), "pooled_prompt_embeds": torch.randn(1, 32)}
    reference, steps = copy.deepcopy(model), []

    def paint(_):
        pipeline(**prompt, height=64, width=64, num_inference_steps=3, output_type="latent")

    model.register_forward_pre_hook(lambda _, args, kwargs: steps.append(copy.deepcopy(kwargs)), with_kwargs=True)
    quantize_(model, FP4, calibration=paint)
    assert [p.tolist() for p in model.parameters()] == calibrated(reference, steps[:3])
    steps.clear()
    assert compare(model, reference, paint) == compare(model, reference, steps[:3])
    model.enable_cache(diffusers.FirstBlockCacheConfig())
    with pytest.raises(ValueError, match="call its disable_cache"):
        compare(model, reference, paint)


def test_direct_calls_of_forward_and_of_parts_and_autocast():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8)), torch.randn(40, 32)
    assert calibrated(model, lambda m: m.forward(x)) == calibrated(model, [x])
    hidden = model[0](x).detach()
    parts = calibrated(model[0], [x]) + calibrated(model[1], [hidden])
    assert calibrated(model, lambda m: m[1](m[0](x))) == parts
    with torch.autocast("cpu"):
        want = calibrated(model, [x.bfloat16()])
    assert calibrated(model, torch.autocast("cpu")(lambda m: m(x.bfloat16()))) == want


def test_refusals_leave_the_model_as_it_was(llama):
    ids, messages, keys = torch.ones(1, 3).long(), [], set(vars(llama))
    for function in (
        lambda: None,
        lambda model: None,
        lambda model: 1 / 0,
        lambda model: model.lm_head(model.model(ids)[0]),
        lambda model: model(ids, past_key_values=transformers.DynamicCache()),
    ):
        with pytest.raises((TypeError, ValueError, ZeroDivisionError)) as error:
            sensitivity(llama, function)
        messages.append(str(error.value))
    assert set(vars(llama)) == keys and not any(m._forward_pre_hooks for m in llama.modules())
    assert_expected_inline(
        "\n".join(messages),
        """\
a function given as batches takes the model alone, as in lambda model: ...
the function given as batches never ran this model; call it there, or a pipeline that holds this very model and not a copy
division by zero
The function given as batches failed.
the function given as batches calls model and lm_head separately, so there is no one output to measure; pass one part as the model, or give batches of the whole model's inputs
the function given as batches passes a key-value cache, which would hide the error of earlier tokens; call generate with token ids, or the model on whole sequences""",
    )
