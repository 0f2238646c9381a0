import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    "numerics",
    "kernels",
    "backends",
    "tensor",
    "training",
    "distributed",
    "calibration",
    "workflow",
    "checkpoint",
    "integrations",
]


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level != 1:
            yield from [node.module.split(".")[0]] if node.module else (alias.name for alias in node.names)


def test_imports_run_downward_and_optional_packages_stay_in_their_layers():
    for height, layer in enumerate(LAYERS):
        forbidden = {"mx_tensor", "transformers", "triton", *LAYERS[height + 1 :]}
        forbidden -= {{"kernels": "triton", "integrations": "transformers"}.get(layer)}
        files = list((ROOT / "mx_tensor" / layer).glob("*.py"))
        assert files
        for path in files:
            assert not forbidden & set(imported_packages(path)), path


def test_the_import_loads_no_optional_library_and_gives_torch_no_hook():
    script = """
import sys, torch
before = set(sys.modules)
import mx_tensor
from torch.nn.modules import module
from torch.optim import optimizer
print({"transformers", "triton", "peft", "accelerate", "torch._dynamo"} & sys.modules.keys() - before)
print([name for scope in (module, optimizer) for name, hooks in vars(scope).items() if name.startswith("_global_") and hooks])
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("set()\n[]\n", "")


def test_it_works_silently_without_triton_or_transformers():
    script = """
import sys
sys.modules["triton"] = sys.modules["transformers"] = None
import torch, mx_tensor
layer = torch.nn.Linear(32, 1, bias=False)
torch.nn.init.ones_(layer.weight)
mx_tensor.quantize_(layer, mx_tensor.MXInferenceConfig(weight="mxfp4"))
print(layer(torch.ones(32)).item())
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("32.0\n", "")
