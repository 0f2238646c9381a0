"""Take a chat model from the Hub to a file of a chosen size, and talk to it.

    python tutorials/fit_a_size.py [--size 90MB] [--text notes.txt] [--out smollm2-fitted]

It needs mx_tensor[transformers] installed, and downloads SmolLM2-135M-Instruct (270 MB). Without a GPU it takes
several minutes.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import mx_tensor


def mx_tensor_command(*arguments: object) -> None:
    """The same as typing `mx-tensor ...`."""
    words = [str(argument) for argument in arguments]
    print("\n$ mx-tensor", shlex.join(words), flush=True)
    if status := subprocess.call([sys.executable, "-m", "mx_tensor", *words]):
        sys.exit(status)


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--size", default="90MB")
parser.add_argument("--text", help="like what the model will meet; left out, some of Python's own manual")
parser.add_argument("--out", type=Path, default=Path("smollm2-fitted"))
options = parser.parse_args()
plan_file = options.out / "plan.json"

# 1. Measure what each format costs in each layer, choose the best mix that fits, and round it with calibration.
#    Four windows of 512 tokens keep this short. More, of your own text, give a better model.
with tempfile.TemporaryDirectory() as scratch:
    if (text := options.text) is None:
        text = Path(scratch, "manual.txt")
        text.write_text("\n".join(topics.values()), encoding="utf-8")
    sample = ("--calibration", text, "--windows", 4)
    mx_tensor_command("quantize", options.model, options.out, "--size", options.size, *sample, "--save-plan", plan_file)

# 2. The plan is JSON. To overrule a choice, edit it, and quantize again with --plan in place of --size.
plan = mx_tensor.load_plan(plan_file)
counts = Counter("dense" if config is None else config.weight for config in plan.values())
print(f"\nLayers in {plan_file}:", ", ".join(f"{count} {fmt}" for fmt, count in counts.most_common()))

# 3. The folder loads packed, and a model shows its formats when it is printed.
model = mx_tensor.from_pretrained(options.out)
print(model.get_input_embeddings(), model.get_decoder().layers[0], sep="\n")
del model

# 4. Talk to it. Without --prompt, this is a conversation.
mx_tensor_command("chat", options.out, "--prompt", "What is the capital of France?", "--max-new-tokens", 40)
print(f"\nTo go on: mx-tensor chat {shlex.quote(str(options.out))}")
