import ast
import graphlib
import importlib.util
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("torch_internals", "common", "numerics", "kernels", "backends", "tensor", "training", "distributed"),
    *("calibration", "workflow", "checkpoint", "integrations", "old_names", "cli", "__main__"),
]
OPTIONAL = {"triton": "mx_tensor.kernels", "transformers": "mx_tensor.integrations.transformers"}
OPTIONAL |= {"gguf": "mx_tensor.integrations.transformers.gguf"}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "mx_tensor").rglob("*.py")
}


def folder_of(module):
    return ".".join(FILES[module].parent.relative_to(ROOT).parts)


def imports_of(module):
    """Those within functions too."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = importlib.util.resolve_name("." * node.level + (node.module or ""), folder_of(module))
            yield from (name if (name := f"{home}.{alias.name}") in FILES else home for alias in node.names)


IMPORTS = [(module, imported) for module in FILES for imported in imports_of(module)]
OWN = [(module, imported) for module, imported in IMPORTS if imported in FILES]


def test_imports_run_downward():
    def height(module):
        # The package's own __init__ gathers the public names, and the command line reads its version.
        return LAYERS.index(module.split(".")[1] if "." in module else "old_names")

    assert ("mx_tensor.kernels.nvidia.gemm_sm90", "mx_tensor.numerics.settings") in OWN
    assert [pair for pair in OWN if height(pair[0]) < height(pair[1])] == []


def test_optional_packages_stay_in_their_folders():
    users = [(module, OPTIONAL[top]) for module, imported in IMPORTS if (top := imported.split(".")[0]) in OPTIONAL]
    assert {home for _, home in users} == set(OPTIONAL.values())
    assert [module for module, home in users if not module.startswith(home)] == []


def test_there_is_no_cycle_of_modules_or_of_folders():
    modules, folders = defaultdict(set), defaultdict(set)
    for module, imported in OWN:
        modules[module].add(imported)
        # An __init__ stands above its folder, and the files beside the package's own are layers of their own.
        ends = [
            m if FILES[m].stem == "__init__" or folder_of(m) == "mx_tensor" else folder_of(m) + "/"
            for m in (module, imported)
        ]
        if ends[0] != ends[1]:
            folders[ends[0]].add(ends[1])
    for graph in (modules, folders):
        # It raises an error that lists the cycle.
        assert "mx_tensor" in graphlib.TopologicalSorter(graph).static_order()


def test_no_folder_is_a_heap_and_the_tests_mirror_them():
    sizes = Counter(path.parent.relative_to(ROOT / "mx_tensor") for path in FILES.values())
    assert [folder for folder, size in sizes.items() if size >= 20] == []
    assert {path.parent.relative_to(ROOT / "test") for path in (ROOT / "test").rglob("test_*.py")} <= sizes.keys()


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
