"""Quantizes a small language model to each MX format, compares size, quality and speed, and generates text.

Run it with `make demo`. The first run downloads the model, about 270 MB.
"""

import copy
import time
from typing import Any

import huggingface_hub
import torch
import transformers

from mx_tensor import MXInferenceConfig, explain_route, quantize_

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
PARAGRAPH = (
    "The lighthouse stood at the end of a narrow road, two miles from the nearest town. Every evening the keeper "
    "climbed the stairs, cleaned the glass and lit the lamp, and every morning he wrote down the weather and the "
    "names of the ships that had passed. In winter the road was often under water, so he kept enough flour, oil and "
    "coal to last until spring. When the lamp was finally replaced by an electric one, he moved into the town and "
    "opened a small shop that repaired clocks. He said that the work was much the same: you keep the wheels clean, "
    "you check the time, and nobody thinks about you unless something goes wrong."
)

transformers.logging.disable_progress_bar()
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


# 1. Get a model. Any nn.Module with linear layers will do.


def load_pretrained() -> tuple[Any, Any, str]:
    """The model, its tokenizer and a prompt."""
    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    cached = all(isinstance(huggingface_hub.try_to_load_from_cache(MODEL, file), str) for file in files)
    if not cached:
        # One short request first, since from_pretrained retries for a long time when there is no network.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(MODEL, "config.json"), timeout=10)
        print(f"Downloading {MODEL}.", flush=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=cached)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, local_files_only=cached)
    return model, tokenizer, prompt


def train_stand_in() -> tuple[Any, Any, str]:
    """A tiny Llama over bytes that has learnt PARAGRAPH by heart, its tokenizer and a prompt."""
    torch.manual_seed(0)
    tokenizer = transformers.ByT5Tokenizer()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=64, intermediate_size=192, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config)
    tokens = tokenizer(PARAGRAPH, return_tensors="pt", add_special_tokens=False).input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(120):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, tokenizer, PARAGRAPH[:20]


try:
    name = MODEL
    model, tokenizer, prompt = load_pretrained()
except Exception as error:  # The hub client's network errors share no narrower base class.
    print(f"Could not get {MODEL} from the Hugging Face hub:")
    print(f"  {type(error).__name__}: {' '.join(str(error).split())}")
    print("Using a tiny built-in model instead, trained for a few seconds on the paragraph it is scored on.")
    print("Its figures show how the library is used, and say nothing about a real model's quality.\n", flush=True)
    name = "The built-in model"
    model, tokenizer, prompt = train_stand_in()
model = model.to(device, dtype).eval().requires_grad_(False)


# 2. Record what the unquantized model predicts, to judge the others by.

tokens = tokenizer(PARAGRAPH, return_tensors="pt", add_special_tokens=False).input_ids.to(device)


def predict(model: torch.nn.Module) -> torch.Tensor:
    return model(tokens).logits[0].float().log_softmax(-1)


reference = predict(model)
dense_bytes = sum(parameter.nbytes for parameter in model.parameters())


# 3. Quantize to each format. quantize_ works in place, so each format gets a copy of the model.

print(f"{name} on {device}, scored on a paragraph of {tokens.numel()} tokens.")
print("KL (nats per token) and top-1 agreement are against the unquantized model.\n")
ROW = "{:<12}{:<13}{:>13}{:>13}{:>9}{:>8}{:>10}"
print(ROW.format("weights", "activations", "linear layers", "whole model", "KL", "top-1", "tokens/s"))
dense = str(dtype).removeprefix("torch.")
linears = [m for m in model.modules() if isinstance(m, torch.nn.Linear) and m is not model.lm_head]
linear_bytes = sum(layer.weight.nbytes for layer in linears)


def tokens_a_second(model: Any, count: int = 16) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        model.generate(first, attention_mask=torch.ones_like(first), min_new_tokens=count, max_new_tokens=count).cpu()
        return time.perf_counter() - start

    first = tokens[:, :1]
    # The first call also pays for what is done once.
    return count / min(seconds(), seconds())


def print_row(weight: str, activation: str, saved_bytes: int, model: torch.nn.Module) -> None:
    predicted = predict(model)
    kl = (reference.exp() * (reference - predicted)).sum(-1).mean()
    agreement = (predicted.argmax(-1) == reference.argmax(-1)).float().mean()
    sizes = (f"{(size - saved_bytes) / 1e6:.2f} MB" for size in (linear_bytes, dense_bytes))
    print(
        ROW.format(weight, activation, *sizes, f"{kl:.4f}", f"{agreement:.0%}", f"{tokens_a_second(model):.0f}"),
        flush=True,
    )


print_row(dense, dense, 0, model)
for weight, activation in [
    ("mxint8", None),
    ("mxfp8_e4m3", None),
    ("mxfp8_e4m3", "mxfp8_e4m3"),
    ("mxfp8_e5m2", None),
    ("mxfp6_e2m3", None),
    ("mxfp6_e3m2", None),
    ("nvfp4", None),
    ("mxfp4", None),
]:
    quantized = copy.deepcopy(model)
    report = quantize_(quantized, MXInferenceConfig(weight=weight, activation=activation))
    print_row(weight, activation or dense, report.bytes_before - report.bytes_after, quantized)


# 4. Pick a format and quantize the model itself. The report has a line per layer, and each is still an nn.Linear.

# A model this small repeats itself in mxfp4, as its KL above warns, so take the next size up.
weight = "mxfp6_e2m3"
report = quantize_(model, MXInferenceConfig(weight=weight))
lines = str(report).splitlines()
print(f"\nThe report for {weight}:", *lines[:5], "...", *lines[len(report.layers) :], sep="\n")
layer = model.model.layers[0].mlp.up_proj
one_token = torch.zeros(1, layer.in_features, device=device, dtype=dtype)
print(f"\nThe route for one token: {explain_route(one_token, layer.weight)}")


# 5. Use it like any other model. The weights stay packed while it runs.

inputs = tokenizer(prompt, return_tensors="pt", add_special_tokens=False).to(device)
print(f"\nGenerating with {weight} weights, from {QUESTION if name == MODEL else prompt!r}:", flush=True)
streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs, max_new_tokens=40, do_sample=False, streamer=streamer)
