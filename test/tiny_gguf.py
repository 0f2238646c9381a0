"""Small models and tokenizers to write as GGUF, and the real llama.cpp to run them."""

import functools
import json
import shutil
import subprocess

import pytest
import torch
from tiny_decoders import tiny_decoder
from tiny_models import transformers

gguf = pytest.importorskip("gguf")
tokenizers = pytest.importorskip("tokenizers")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-results"), reason="needs llama.cpp's programs on PATH")

TEXT = (
    "In 1984 they'd sold 1234567 naïve McDonald's-style toys/games, and WE'LL see why.\n\n"
    "1.  Größe  2 ist/\n\tnicht   alles!!!\n日本語 🙂 (x=3.14) end"
)
TEMPLATE = "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}"
VOCABULARY = 448
_SIZES = {"vocab_size": VOCABULARY, "intermediate_size": 128, "max_position_embeddings": 256}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-2}
FAMILIES = {
    "Llama": {"attention_bias": True, "head_dim": 32},
    "Mistral": {"sliding_window": None},
    "Mixtral": {},
    "Qwen2": {"use_sliding_window": False, "layer_types": None},
    "Qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "Qwen3Moe": {"mlp_only_layers": [], "norm_topk_prob": True, "moe_intermediate_size": 64},
}


def tiny(family="Llama", **changes):
    return tiny_decoder(family, **_SIZES | FAMILIES[family] | changes)


@functools.cache
def _trained(is_byte_level):
    """On text that is not split into words, so that any other way of splitting it gives other tokens."""
    steps = tokenizers.pre_tokenizers
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = steps.ByteLevel(False, use_regex=False) if is_byte_level else steps.Metaspace(split=False)
    options = {"initial_alphabet": steps.ByteLevel.alphabet()} if is_byte_level else {"limit_alphabet": 40}
    size = 420 if is_byte_level else 160
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, max_token_length=4, show_progress=False, **options)
    trained.train_from_iterator([TEXT], trainer)
    model = json.loads(trained.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(pair) for pair in model["merges"]]


def qwen_tokenizer():
    tokens, merges = _trained(True)
    tokenizer = transformers.Qwen2Tokenizer({token: i for i, token in enumerate(tokens)}, merges)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def llama2_tokenizer(**options):
    tokens, merges = _trained(False)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *tokens]
    # Against the order of the merges, which alone must decide.
    tokens[259:] = tokens[:258:-1]
    return transformers.LlamaTokenizer({t: i for i, t in enumerate(tokens)}, merges, add_bos_token=True, **options)


def byte_level_tokenizer(*steps, ignore_merges=False, **options):
    tokens, merges = _trained(True)
    # No merge gives the last, so only a tokenizer that ignores them finds it.
    vocabulary = {token: i for i, token in enumerate([*tokens, "Ġalles"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=ignore_merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(list(steps))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<b>", eos_token="<e>", **options)


def fields_of(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def tensors_of(file):
    """Each one's type, and its values by gguf's own dequantizer."""
    return {
        t.name: (t.tensor_type.name, torch.tensor(gguf.dequantize(t.data, t.tensor_type)))
        for t in gguf.GGUFReader(file).tensors
    }


def run(program, file, *arguments):
    done = subprocess.run([program, "-m", file, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return (done.stdout + done.stderr).decode(errors="replace")


def llama_cpp_on(file, text):
    """The tokens that it cuts the text into, and its logits after each."""
    results = file.with_suffix(".results")
    # In small batches, which its own kernels multiply. It may leave larger ones to a BLAS, dequantized.
    run("llama-results", file, "-p", text, "--no-escape", "-o", results, "-t", 1, "-c", 256, "-ub", 16)
    tokens, logits = (torch.tensor(t.data) for t in gguf.GGUFReader(results).tensors)
    return tokens.tolist(), logits.view(len(tokens), -1)
