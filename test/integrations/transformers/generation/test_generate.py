"""generate gives what it gave before optimize_for_generation_."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from nvfp4_layers import calibrated
from tiny_decoders import (
    FAMILIES,
    REPLAYED,
    WINDOW,
    assert_as_ordinary,
    assert_same_call,
    cache_of,
    generate,
    prompt,
    tiny_decoder,
)
from tiny_models import transformers

from mx_tensor import MXInferenceConfig, optimize_for_generation_
from mx_tensor.integrations.transformers import internals
from mx_tensor.integrations.transformers.generation import engine, families, optimize, rings, turns

MIXTURES = ("Mixtral", "Qwen3Moe", "GptOss")


def optimized(*args, **kwargs):
    model = tiny_decoder(*args, **kwargs)
    return model, optimize_for_generation_(model)


def test_every_family_is_tested():
    assert {type(tiny_decoder(family, quantization=None)).__name__ for family in FAMILIES} == families.FAMILIES.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_padding_and_a_prompt_longer_than_the_window(graph_device, family):
    # A GPU multiplies packed experts one at a time in float32.
    model = tiny_decoder(family, graph_device, quantization=None if family in MIXTURES else "mxfp4")
    inputs, steps = prompt(model, length=WINDOW + 2), 3 if graph_device == "cpu" else 40
    want = generate(model, inputs, max_new_tokens=steps)
    report = optimize_for_generation_(model)
    assert_same_call(generate(model, inputs, max_new_tokens=steps), want)
    assert (report.last_call, report.not_done) == (REPLAYED, ())


@pytest.mark.parametrize("are_alike", [True, False])
def test_nvfp4_projections_are_joined_unless_they_round_their_input_otherwise(graph_device, are_alike):
    model = tiny_decoder("Llama", graph_device, quantization="nvfp4", num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight.copy_(3 * attention.k_proj.weight.dequantize())
    for layer, scale in zip((attention.q_proj, attention.k_proj, attention.v_proj), (1, 1, 2 - are_alike), strict=True):
        layer.weight = torch.nn.Parameter(calibrated(layer.weight, scale * 1e-4), False)
    report = optimize_for_generation_(model)
    assert len(report.not_done) == (not are_alike)
    assert_as_ordinary(model, report, prompt(model), max_new_tokens=2)


def assert_near_with_the_same_tokens(model, report, inputs, tolerance):
    """In 16 bits a near tie may go either way, so the second call is given the tokens of the first."""
    want = generate(model, inputs, max_new_tokens=24, disable_compile=True)

    def follow(tokens, scores):
        return scores.scatter(1, want.sequences[:, tokens.shape[1], None], torch.inf)

    got = generate(model, inputs, max_new_tokens=24, logits_processor=[follow])
    assert report.last_call == REPLAYED
    got, want = torch.stack(got.logits[1:]), torch.stack(want.logits[1:])
    # A near tie in a router swaps a whole expert for that token.
    is_near = (got - want).norm(dim=-1) <= tolerance * want.norm(dim=-1)
    assert is_near.float().mean() >= (0.8 if hasattr(model.config, "num_experts_per_tok") else 1)
    assert (got.argmax(-1) == want.argmax(-1)).float().mean() >= 0.8


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "dtype, fmt",
    [(torch.bfloat16, "mxfp4"), (torch.float16, "mxfp8"), (torch.bfloat16, "nvfp4"), (torch.bfloat16, None)],
)
def test_each_family_in_16_bits(family, dtype, fmt):
    model, report = optimized(family, "cuda", dtype, fmt)
    # Experts are gathered for the first, and sorted for the second.
    for batch in (2, 12):
        assert_near_with_the_same_tokens(model, report, prompt(model, batch), 0.05 if dtype == torch.bfloat16 else 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["GptOss", "Gemma3Text"])
def test_with_inductor(family):
    model = tiny_decoder(family, "cuda", torch.bfloat16)
    report = optimize_for_generation_(model, compile=True)
    for batch in (1, 12):
        assert_near_with_the_same_tokens(model, report, prompt(model, batch), 0.05)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "backend, activation",
    [(name, None) for name in ("torch", "dequantize", "portable")]
    + [(name, "mxfp8") for name in ("auto", "scaled_mm", "triton_fp8", "dot_scaled")],
)
def test_each_backend_is_captured_with_a_packed_embedding_and_head(backend, activation):
    config = MXInferenceConfig(weight="mxfp4", activation=activation, backend=backend)
    ends = dict.fromkeys(["lm_head", "model.embed_tokens"], MXInferenceConfig(weight="mxfp8"))
    model, report = optimized(
        "Llama", "cuda", torch.bfloat16, ends | {"*": config}, hidden_size=128, intermediate_size=256, head_dim=64
    )
    assert_near_with_the_same_tokens(model, report, prompt(model, 4), 0.2 if activation else 0.05)


def test_sampling_a_streamer_and_an_early_end(graph_device):
    model, report = optimized("Mistral", graph_device)
    inputs = prompt(model, length=3)
    sampling = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "max_new_tokens": 9}
    ends = generate(model, inputs, disable_compile=True, **sampling).sequences[[0, 1], [4, 6]].tolist()
    streamed, at_the_end = [], []

    class Streamer:
        def put(self, tokens):
            streamed.append(tokens.view(2, -1))

        def end(self):
            at_the_end.extend([cache.get_seq_length(), report.last_call])

    want = generate(model, inputs, disable_compile=True, eos_token_id=ends, **sampling)
    cache = transformers.DynamicCache(config=model.config)
    given = {internals.cache_argument(want): cache}
    got = generate(model, inputs, eos_token_id=ends, streamer=Streamer(), **sampling, **given)
    assert_same_call(got, want)
    assert report.last_call == REPLAYED and got.sequences.shape == (2, 7) and got.sequences[0, -1] == 0
    assert torch.equal(torch.cat(streamed, 1), got.sequences.cpu()) and at_the_end == [6, REPLAYED]


def test_a_criterion_stops_it_and_the_next_call_goes_on_from_its_cache(graph_device):
    model, report = optimized("Qwen2", graph_device)

    def is_done(tokens, scores, **_):
        return torch.full((len(tokens),), tokens.shape[1] == 9, device=tokens.device)

    first = assert_as_ordinary(model, report, prompt(model, 1), stopping_criteria=[is_done])
    assert first.sequences.shape == (1, 9)
    inputs = {"input_ids": torch.cat([first.sequences, prompt(model, 1, 2)["input_ids"]], 1)}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    got = generate(model, inputs | {internals.cache_argument(first): cache_of(first)}, max_new_tokens=2)
    assert report.last_call == REPLAYED
    assert_same_call(got, generate(model, inputs, max_new_tokens=2, disable_compile=True))


def test_the_rings_grow_and_then_wrap(graph_device, monkeypatch):
    monkeypatch.setattr(rings, "_LEAST_ROOM", 2)
    model, report = optimized("Qwen2", graph_device)
    assert_as_ordinary(model, report, prompt(model, 1, 1), max_new_tokens=8 if graph_device == "cpu" else 300)


def test_a_cache_that_keeps_more_than_the_window(graph_device):
    model, report = optimized("Mistral", graph_device)
    inputs, name = prompt(model, 1), "past_key_values"
    want = generate(model, inputs | {name: transformers.DynamicCache()}, disable_compile=True, max_new_tokens=2)
    assert_same_call(generate(model, inputs | {name: transformers.DynamicCache()}, max_new_tokens=2), want)
    assert report.last_call == REPLAYED


def test_lengths_share_a_graph_and_batch_sizes_do_not_pile_up(graph_device, monkeypatch):
    monkeypatch.setattr(engine, "MOST_GRAPHS", 2)
    model, report = optimized("Llama", graph_device, num_hidden_layers=1)
    graphs, seen = optimize.ENGINES[model].graphs, []
    for batch, length in [(1, 3), (1, 70), (2, 5), (1, 9), (3, 4), (1, 2)]:
        with torch.inference_mode(length % 2 == 1):
            assert_as_ordinary(model, report, prompt(model, batch, length), max_new_tokens=2)
        seen += [graph for graph in graphs.values() if graph not in seen]
    assert len(seen) == 3 and [batch for _, (batch, _) in graphs] == [3, 1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 3},
        {"prefill_chunk_size": 3},
        {"no_repeat_ngram_size": 2, "min_new_tokens": 9, "max_new_tokens": 12, "eos_token_id": 5},
        {"guidance_scale": 1.5},
    ],
)
def test_other_options(options):
    model, report = optimized("Qwen3", "cuda")
    assert_as_ordinary(model, report, prompt(model), **options)
    embedded = {"inputs_embeds": torch.randn(2, 5, 64, device="cuda")}
    assert_as_ordinary(model, report, embedded, max_new_tokens=6)


@pytest.mark.gpu
def test_threads_generate_while_others_capture():
    model, report = optimized("Qwen2", "cuda")
    ordinary, prompts = copy.deepcopy(model), [prompt(model, 1 + turn % 5, 3 + turn) for turn in range(20)]
    generate(model, prompts[0])

    def run(inputs):
        # It draws random numbers, which torch refuses during a capture, but only one token can win.
        with torch.cuda.stream(torch.cuda.Stream() if len(inputs["input_ids"]) % 2 else None):
            return model.generate(**inputs, max_new_tokens=60, do_sample=True, top_k=1).cpu()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, prompts))
    for inputs, got in zip(prompts, results, strict=True):
        assert torch.equal(got, ordinary.generate(**inputs, max_new_tokens=60, do_sample=False).cpu())
    assert report.last_call == REPLAYED and len(optimize.ENGINES[model].graphs) == 5


def test_two_calls_of_one_graph_keep_their_own_state(graph_device):
    model, _ = optimized("Llama", graph_device, num_hidden_layers=1)
    outer, inner, results = prompt(model, 1), prompt(model, 1, 4), []

    def interrupt(tokens, scores):
        if tokens.shape[1] == 8:
            results.append(generate(model, inner, max_new_tokens=2))
        return scores

    got = generate(model, outer, max_new_tokens=3, logits_processor=[interrupt])
    assert_same_call(got, generate(model, outer, max_new_tokens=3, disable_compile=True))
    assert_same_call(results[0], generate(model, inner, max_new_tokens=2, disable_compile=True))


def test_a_capture_waits_for_other_threads_but_not_for_ever(monkeypatch):
    (started, may_step, stepped), has_ended = (threading.Event() for _ in range(3)), []

    def other():
        with turns.running():
            started.set()
            may_step.wait()
            turns.give_way()
            stepped.set()
            time.sleep(0.1)
            has_ended.append(True)

    with ThreadPoolExecutor(1) as pool, turns.running():
        pool.submit(other)
        started.wait()
        with monkeypatch.context() as patch:
            patch.setattr(turns, "PATIENCE", 0.01)
            with turns.alone() as is_alone:
                assert not is_alone
        # A second wait would see the other thread stop.
        threading.Timer(0.2, may_step.set).start()
        with turns.alone() as is_alone:
            assert not is_alone
        stepped.wait()
        with turns.alone() as is_alone:
            assert is_alone and has_ended == [True]


def test_an_interrupted_call_leaves_a_whole_cache(graph_device):
    model, _ = optimized("Llama", graph_device, num_hidden_layers=1)
    cache = transformers.DynamicCache(config=model.config)

    def interrupt(tokens, scores):
        if tokens.shape[1] == 9:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        generate(model, prompt(model, 1), past_key_values=cache, logits_processor=[interrupt])
    assert cache.get_seq_length() == 9
