"""Peak memory of converting a synthetic 4 GB Llama checkpoint, and of loading the result. It needs 7 GB of disk."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHARD_BYTES = 500_000_000

# In a process of its own, since a child's peak starts from its parent's size.
WRITE = f"""
import sys, torch, transformers
from pathlib import Path
from mx_tensor.checkpoint.layouts import NATIVE
from mx_tensor.checkpoint.writing import write_shards
config = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=30, num_attention_heads=16, vocab_size=8192,
    dtype="bfloat16", architectures=["LlamaForCausalLM"],
)
config.save_pretrained(sys.argv[1])
with torch.device("meta"):
    shapes = {{name: t.shape for name, t in transformers.LlamaForCausalLM(config).state_dict().items()}}
values = torch.randn(8192 * 2048).div(50).bfloat16()
tensors = ((name, values[: shape.numel()].view(shape).clone()) for name, shape in shapes.items())
write_shards(Path(sys.argv[1]), tensors, NATIVE, {SHARD_BYTES})
"""
IMPORT = "import sys, torch, mx_tensor; from transformers import LlamaForCausalLM"
LOAD = IMPORT + "; mx_tensor.from_pretrained(sys.argv[1])(torch.tensor([[1]]))"


def report(work: str, *arguments: object) -> None:
    """Prints the peak resident memory of a Python process, mapped files included."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Could not {work}.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{work:44} peak {peak / 1e9:.2f} GB, {time.perf_counter() - start:.0f} s", flush=True)


def describe(folder: Path) -> None:
    sizes = [file.stat().st_size / 1e9 for file in folder.glob("*.safetensors")]
    print(f"{folder.name}: {sum(sizes):.2f} GB in {len(sizes)} shards, the largest {max(sizes):.2f} GB", flush=True)


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        dense, packed = Path(scratch, "dense"), Path(scratch, "packed")
        subprocess.run([sys.executable, "-c", WRITE, dense], check=True)
        describe(dense)
        report("import torch, transformers and mx_tensor", "-c", IMPORT)
        report("mx-tensor quantize --weight mxfp4", "-m", "mx_tensor", "quantize", dense, packed, "--weight", "mxfp4")
        describe(packed)
        report("from_pretrained, and one token", "-c", LOAD, packed)
