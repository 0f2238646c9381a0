"""The files, in the real llama.cpp."""

import json
import math
import re
from pydoc_data.topics import topics

import pytest
import torch
from tiny_gguf import (
    FAMILIES,
    TEXT,
    byte_level_tokenizer,
    fields_of,
    llama2_tokenizer,
    llama_cpp_on,
    needs_llama_cpp,
    qwen_tokenizer,
    run,
    tiny,
    tokenizers,
    transformers,
)

from mx_tensor import MXInferenceConfig, export, from_pretrained, quantize_

pytestmark = needs_llama_cpp
FP4, INT8, NVFP4 = (MXInferenceConfig(weight=name) for name in ("mxfp4", "mxint8", "nvfp4"))
IN_NVFP4 = {"quantization": {"lm_head": NVFP4, "*": NVFP4}, "mlp_bias": False, "tie_word_embeddings": False}
_SCALED = {"factor": 4.0, "rope_theta": 500.0}
LLAMA3 = _SCALED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    **{family: (family, {}) for family in FAMILIES},
    **{f"{family} in nvfp4": (family, IN_NVFP4) for family in FAMILIES if family != "Qwen2"},
    "llama3 rope": ("Llama", {"rope_parameters": LLAMA3 | {"rope_type": "llama3"}}),
    "linear rope": ("Llama", {"rope_parameters": _SCALED | {"rope_type": "linear"}}),
    "yarn": ("Qwen2", {"rope_parameters": _SCALED | {"rope_type": "yarn", "original_max_position_embeddings": 64}}),
    "packed embedding": ("Qwen3", {"quantization": {"model.embed_tokens": FP4, "*": FP4}}),
    "mxint8": ("Llama", {"quantization": {"model.embed_tokens": INT8, "lm_head": INT8, "*.mlp": FP4, "*": INT8}}),
    "dense experts": ("Mixtral", {"quantization": {"*.self_attn": FP4}, "dtype": torch.float16}),
}


@pytest.mark.parametrize("case", MODELS)
def test_it_gives_our_logits(case, tmp_path):
    family, changes = MODELS[case]
    model = tiny(family, **changes)
    export(model, file := tmp_path / "model.gguf", tokenizer=qwen_tokenizer())
    tokens, got = llama_cpp_on(file, TEXT)
    with torch.no_grad():
        want = model.float()(torch.tensor([tokens])).logits[0]
    errors = (got - want).norm(dim=1) / want.norm(dim=1)
    # llama.cpp rounds activations to 8 bits, which can also send a token to another expert.
    assert len(tokens) > 64 and errors.quantile(0.9) < 0.05


def split_by(pattern):
    steps = tokenizers.pre_tokenizers
    return steps.Split(tokenizers.Regex(pattern), "isolated"), steps.ByteLevel(False, use_regex=False)


def older_llama2_tokenizer():
    backend, steps = llama2_tokenizer().backend_tokenizer, tokenizers.normalizers
    backend.pre_tokenizer, backend.normalizer = None, steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


LLAMA3_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEKKEN_WORDS = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BYTES = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZERS = {
    "qwen2": qwen_tokenizer,
    "gpt-2": lambda: byte_level_tokenizer(BYTES, add_bos_token=True, add_eos_token=True),
    "smollm": lambda: byte_level_tokenizer(tokenizers.pre_tokenizers.Digits(True), BYTES),
    "llama-bpe": lambda: byte_level_tokenizer(*split_by(LLAMA3_WORDS), ignore_merges=True, add_bos_token=True),
    "smaug-bpe": lambda: byte_level_tokenizer(*split_by(LLAMA3_WORDS)),
    "tekken": lambda: byte_level_tokenizer(*split_by(TEKKEN_WORDS), ignore_merges=True),
    "sentencepiece": llama2_tokenizer,
    "older sentencepiece": older_llama2_tokenizer,
    "sentencepiece with no prefix": lambda: llama2_tokenizer(add_prefix_space=False),
}


def tokens_of(file, text):
    return json.loads(run("llama-tokenize", file, "-p", text, "--no-escape", "--ids", "--log-disable").splitlines()[0])


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_it_cuts_text_as_the_tokenizer_does(kind, tmp_path):
    tokenizer = TOKENIZERS[kind]()
    export(tiny(), file := tmp_path / "model.gguf", tokenizer=tokenizer)
    if "sentencepiece" not in kind:
        assert fields_of(file)["tokenizer.ggml.pre"] == kind
    text = TEXT + " and then, unseen: 5678 ☃ toes seem sold<think>" + tokenizer.eos_token
    assert tokens_of(file, text) == tokenizer(text).input_ids


def test_calibrated_smollm2_keeps_its_perplexity_and_chats(download, tmp_path):
    folder, length, windows = download("HuggingFaceTB/SmolLM2-135M-Instruct"), 256, 4
    # From the file itself, since transformers leaves out its splitting of digits.
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    # Prose from Python's own manual.
    text, other = (" ".join(topics[topic].split()) for topic in ("execmodel", "specialnames"))
    model = from_pretrained(folder, dtype=torch.float32)
    quantize_(model, FP4, calibration=[torch.tensor([tokenizer.encode(other).ids[:1536]]).view(3, 512)])
    export(model, file := tmp_path / "model.gguf", layout="gguf")

    tokens = tokenizer.encode(text).ids
    assert tokens_of(file, text) == tokens
    (tmp_path / "text").write_text(text, encoding="utf-8")
    printed = run(
        "llama-perplexity", file, "-f", tmp_path / "text", "--no-escape", "-c", length, "--chunks", windows, "-t", 1
    )
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", printed)[1])
    # It scores the second half of each window.
    batch, half = torch.tensor(tokens[: windows * length]).view(windows, length), length // 2
    with torch.no_grad():
        logits = model(batch, logits_to_keep=half).logits[:, :-1]
    ours = math.exp(torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, half + 1 :].flatten()))
    assert theirs == pytest.approx(ours, rel=0.02)

    question = "-p", "What is the capital of France?", "--single-turn", "--jinja", "--temp", 0
    answer = run("llama-completion", file, *question, "-n", 16, "-c", 256, "-t", 1)
    assert "named SmolLM" in answer and "Paris" in answer
