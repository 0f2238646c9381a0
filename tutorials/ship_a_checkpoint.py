"""Quantize a checkpoint with the command line, then load it packed and generate text.

    python tutorials/ship_a_checkpoint.py

It needs mx_tensor[transformers] installed, and downloads SmolLM2-135M-Instruct (270 MB).
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

import mx_tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def mx_tensor_command(*arguments: str) -> str:
    """The same as typing `mx-tensor ...`."""
    print("$ mx-tensor", *arguments, flush=True)
    return subprocess.check_output([sys.executable, "-m", "mx_tensor", *arguments], text=True)


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch, "smollm2-mxfp6")

    # 1. Convert, a tensor at a time. The tokenizer and the model's other files come along.
    print(mx_tensor_command("quantize", MODEL, str(folder), "--weight", "mxfp6"))

    # 2. Look inside.
    lines = mx_tensor_command("inspect", str(folder)).splitlines()
    print(*lines[:5], "...", lines[-1], "", sep="\n")

    # 3. Load it. The weights stay packed.
    model, tokenizer = mx_tensor.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    print(model.model.layers[0].mlp.up_proj.weight)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))

    # 4. For vLLM, write the same bytes in the compressed-tensors layout.
    served = Path(scratch, "for-vllm")
    mx_tensor.export(model, served)
    tokenizer.save_pretrained(served)
    print("\nFor vLLM:", *sorted(file.name for file in served.iterdir()))
