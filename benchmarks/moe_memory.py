"""Memory and speed of generation for a model of gpt-oss-20b's shape, with random weights and MXFP4 experts.

python benchmarks/moe_memory.py [--small] [--device cpu] [--prompt 512] [--new-tokens 64]
"""

import argparse
import resource
import time

import torch
from transformers import AutoModelForCausalLM, GptOssConfig

from mx_tensor import MXInferenceConfig, MXTensor, on_fallback, quantize_

FULL = {"hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24, "vocab_size": 201088}
FULL |= {"num_local_experts": 32, "num_attention_heads": 64, "num_key_value_heads": 8}
SMALL = {"hidden_size": 96, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 512}
SMALL |= {"num_local_experts": 8, "num_attention_heads": 4, "num_key_value_heads": 2}


@torch.no_grad()
def build(shape: dict[str, int], device: torch.device) -> torch.nn.Module:
    """Packed on the meta device, and then filled an expert at a time."""
    config = GptOssConfig(**shape, num_experts_per_tok=4, head_dim=64, sliding_window=128)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    quantize_(model, {"*.experts": MXInferenceConfig(weight="mxfp4")})
    model.to_empty(device=device)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    for name, p in model.named_parameters():
        if isinstance(p, MXTensor):
            for expert in p:
                expert.copy_(torch.empty(expert.shape, dtype=p.dtype, device=device).normal_(std=0.02))
        elif name.endswith("norm.weight"):
            p.fill_(1)
        else:
            p.normal_(std=0.02)
    return model.eval()


def seconds_to_generate(model: torch.nn.Module, prompt: torch.Tensor, count: int) -> float:
    start = time.perf_counter()
    with on_fallback("raise"):
        tokens = model.generate(prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False)
    tokens.cpu()  # Waits for the GPU.
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--small", action="store_true", help="a tiny shape, which a CPU can run")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--prompt", type=int, default=512, help="its length in tokens")
    parser.add_argument("--new-tokens", type=int, default=64)
    options = parser.parse_args()
    device, count = options.device, options.new_tokens
    if device.type != "cuda" and not options.small:
        parser.error("the full shape needs a GPU; add --small")
    if options.prompt < 1 or count < 2:
        parser.error("give a prompt of at least 1 token, and at least 2 new tokens")

    torch.manual_seed(0)
    start = time.perf_counter()
    model = build(SMALL if options.small else FULL, device)
    parameters = list(model.parameters())
    stored = sum(p.qdata.nbytes + p.scale.nbytes if isinstance(p, MXTensor) else p.nbytes for p in parameters)
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}")
    print(f"{sum(map(torch.numel, parameters)):,} parameters in {stored / 1e9:.4g} GB", end=", ")
    print(f"built in {time.perf_counter() - start:.1f} s")

    prompt = torch.randint(model.config.vocab_size, (1, options.prompt), device=device)
    seconds_to_generate(model, prompt, 2)  # Compiles the kernels.
    first, whole = (seconds_to_generate(model, prompt, n) for n in (1, count))
    with torch.no_grad():
        if not model(prompt, logits_to_keep=1).logits.isfinite().all():
            raise SystemExit("the logits hold NaN or Inf")
    print(f"{options.prompt} tokens of prompt in {first * 1e3:.0f} ms", end=", ")
    print(f"then {(count - 1) / (whole - first):.1f} tokens a second, without torch.compile")
    if device.type == "cuda":
        allocated, reserved = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        print(f"peak memory, building included: {allocated / 1e9:.2f} GB allocated, {reserved / 1e9:.2f} GB reserved")
    else:
        print(f"peak memory of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
