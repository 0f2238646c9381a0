"""Size and quality of our GGUF files beside llama.cpp's own quantizations, all scored by llama.cpp.

    python benchmarks/gguf_quality.py wikitext2_test.txt wikitext2_valid.txt

llama.cpp's programs must be on PATH. Its llama-perplexity cuts the first text into windows of 512 tokens, and scores
the second half of each, against the unquantized model's predictions for the KL divergence. The second text calibrates
our files, and gives llama.cpp its importance matrix. Every quantized file has its embedding in Q8_0, which
llama-quantize chooses for this model, and which is mxint8 in ours. docs/gguf.md has the results.
"""

import argparse
import copy
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from mx_tensor import MXInferenceConfig, export, from_pretrained, quantize_
from mx_tensor.common.text import Text
from mx_tensor.integrations.transformers.gguf.sources import source_of
from mx_tensor.integrations.transformers.gguf.writing import write
from mx_tensor.integrations.transformers.language import Sample, windows_of

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 512


def llama_cpp(program: str, *arguments: object) -> str:
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(f"{program} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def figure(label: str, printed: str) -> str:
    """With its standard error."""
    if not (found := re.search(rf"{label}\s*[:=]\s*([\d.]+)\s*(?:±|\+/-)\s*([\d.]+)", printed)):
        raise ValueError(f"llama-perplexity printed no figure for {label!r}; the text may be too short")
    return f"{float(found[1]):.3f} ± {float(found[2]):.3f}"


def run(args: argparse.Namespace, folder: Path) -> None:
    if not shutil.which("llama-perplexity"):
        raise OSError("llama.cpp's programs are not on PATH; conda-forge has them, as llama.cpp")
    transformers.logging.disable_progress_bar()
    model, tokenizer = (
        from_pretrained(args.model, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(args.model),
    )
    batches = windows_of(Sample(Text(args.calibration), args.calibration_windows, LENGTH), tokenizer, model.config)
    dense, file, importance = (folder / f"{name}.gguf" for name in ("dense", "quantized", "importance"))
    common = "-c", LENGTH, "-b", LENGTH, "-t", torch.get_num_threads(), "--no-escape"
    scoring = *common, "-f", args.text, "--chunks", args.windows, "--kl-divergence-base", folder / "predictions"

    def row(name: str, path: Path, perplexity: str, kl: str) -> None:
        print(f"{name:<32}{path.stat().st_size / 1e6:>7.1f}{perplexity:>18}{kl:>18}", flush=True)

    def score(name: str) -> None:
        printed = llama_cpp("llama-perplexity", "-m", file, *scoring, "--kl-divergence")
        row(name, file, figure(r"Mean PPL\(Q\)", printed), figure(r"Mean\s+KLD", printed))

    print(f"{args.model}, {args.windows} x {LENGTH} tokens of {args.text.name}")
    print(f"{'weights':<32}{'MB':>7}{'perplexity':>18}{'KL':>18}", flush=True)
    write(source_of(model), dense, args.model)
    row("unquantized", dense, figure("PPL", llama_cpp("llama-perplexity", "-m", dense, *scoring)), "")

    embedding = {"model.embed_tokens": MXInferenceConfig(weight="mxint8")}
    for fmt, calibration in (("mxfp4", None), ("mxfp4", batches), ("nvfp4", batches)):
        quantize_(ours := copy.deepcopy(model), MXInferenceConfig(weight=fmt), calibration=calibration)
        quantize_(ours, embedding)
        export(ours, file, layout="gguf")
        score(fmt + ", calibrated" * bool(calibration))

    samples = "-f", args.calibration, "--chunks", args.calibration_windows
    llama_cpp("llama-imatrix", "-m", dense, *common, *samples, "--no-ppl", "-o", importance)
    for options in ((), ("--imatrix", importance)):
        for kind in ("Q4_0", "Q4_K_M"):
            llama_cpp("llama-quantize", *options, dense, file, kind, torch.get_num_threads())
            score(kind + ", importance matrix" * bool(options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a text file in UTF-8, to score")
    parser.add_argument("calibration", type=Path, help="another, to calibrate on")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--windows", type=int, default=12, help="windows to score (default: %(default)s)")
    parser.add_argument("--calibration-windows", type=int, default=16, help="(default: %(default)s)")
    try:
        with tempfile.TemporaryDirectory() as folder:
            run(parser.parse_args(), Path(folder))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
