"""If one of these fails, torch or Triton has moved a name. Mend torch_internals.py or triton_internals.py."""

import ast
import functools
import importlib
import inspect
import re
import types
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from layers import quantized
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from mx_tensor import MXTensor, kernels, to_mx
from mx_tensor import torch_internals as internals
from mx_tensor.kernels.common.errors import CompileError
from mx_tensor.numerics.settings import Matmul, resolve

SOURCES = {path: ast.parse(path.read_text()) for path in Path(internals.__file__).parent.rglob("*.py")}
SHARDING_METHODS = [
    (module, owner, name)
    for module, owners in internals.SHARDING_METHODS.items()
    for owner, names in owners.items()
    for name in names
]


def private_names(tree, own):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr):
            if node.attr not in own or ast.unparse(node).startswith("torch."):
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if re.search(r"\._[^_]|^triton\.(?!language$)", name):
                    yield name


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store) and re.fullmatch(r"(self\.)?\w+", ast.unparse(node)):
            yield ast.unparse(node).removeprefix("self.")


def test_no_other_module_uses_a_private_name_of_another_library():
    own = {"_replace", "_asdict", "_fields"}.union(*map(defined_names, SOURCES.values()))
    sample = ast.parse(
        "import triton.runtime\nfrom torch.utils import _pytree\nmodule._parameters, t._spec, torch._map"
    )
    assert list(private_names(sample, own)) == ["triton.runtime", "torch.utils._pytree", "_parameters", "_map"]
    others = {path: tree for path, tree in SOURCES.items() if not path.stem.endswith("internals")}
    assert [(path.name, name) for path, tree in others.items() for name in private_names(tree, own)] == []


def test_what_a_tensor_and_an_op_tell():
    t = torch.zeros(4)
    t.add_(1)
    assert internals.version_of(t) == 1 and internals.base_of(t[1:]) is t and internals.base_of(t) is None
    assert internals.schema_of(torch.ops.aten.add_.Tensor).is_mutable
    assert internals.is_composite(torch.ops.aten.ravel.default) and not internals.is_composite(
        torch.ops.aten.mm.default
    )
    assert internals.call_composite(torch.ops.aten.ravel.default, t.view(2, 2)).shape == (4,)


def test_whatever_watches_the_dispatcher_is_seen():
    seen = []

    def look(t):
        seen.append(internals.dispatcher_is_watched())
        return t

    look(t := torch.ones(2))
    for watcher in (torch.autocast("cpu"), FlopCounterMode(display=False), torch.autograd.forward_ad.dual_level()):
        with watcher:
            look(t)
    torch.vmap(look)(t)
    with torch.autocast("cpu"), internals.without_autocast():
        look(t)
    assert seen == [False, True, True, True, True, False]


def test_a_constant_is_marked_as_torch_marks_it():
    ours, theirs = internals.constant_when_compiled(lambda: 1), torch.compiler.assume_constant_result(lambda: 1)
    assert vars(ours).items() <= vars(theirs).items()


def test_what_dynamo_tells_of_a_graph():
    """test_unwrapping.py tries the guards."""
    graphs, dynamo_graphs = [], importlib.import_module(internals.DYNAMO_GRAPHS)

    def look(graph):
        inputs = {tuple(internals.traced_value(node).shape): node for node in graph.find_nodes(op="placeholder")}
        internals.share_static_address(inputs[2,], inputs[1,])
        graphs.append((internals.has_forward_gradients(graph), inputs))

    def function(x, parameter):
        with torch.autograd.forward_ad.dual_level():
            return x + parameter

    args, original = (torch.ones(1), nn.Parameter(torch.ones(2))), dynamo_graphs.OutputGraph.remove_unused_graphargs
    internals.rewrite_compiled_graphs(dynamo_graphs, look)
    try:
        for each in (function, lambda x, parameter: x + parameter):
            torch.compile(each, backend="eager", fullgraph=True)(*args)
    finally:
        dynamo_graphs.OutputGraph.remove_unused_graphargs = original
    assert [has_forward_gradients for has_forward_gradients, _ in graphs] == [True, False]
    node = graphs[1][1][1,]
    assert internals.is_plain_fake(internals.traced_value(node)) and not internals.is_plain_fake(args[0])
    assert node.meta["tensor_dict"] == graphs[1][1][2,].meta["tensor_dict"] != {}


def test_the_function_being_traced(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "mx_tensor.tensor.ops.fallback.report_fallback", lambda *_: seen.append(internals.function_being_traced())
    )
    torch.compile(lambda t: torch.tanh(t), backend="eager", fullgraph=True)(to_mx(torch.ones(32)))
    assert seen[0] is torch.tanh and seen[-1] is None


def test_the_tables_and_hooks_of_a_module():
    module = nn.Sequential(layer := nn.Linear(2, 2, bias=False))
    layer.register_buffer("table", torch.ones(1), persistent=False)
    assert internals.children_of(module) == {"0": layer} and internals.parameters_of(layer)["weight"] is layer.weight
    assert internals.buffers_of(layer).keys() == internals.unsaved_buffers_of(layer) == {"table"}
    assert getattr(torch.compile(module, backend="eager"), internals.COMPILED_CHILD) is module
    calls = []
    layer.register_forward_pre_hook(pytest.fail, with_kwargs=True)
    layer.register_forward_hook(pytest.fail)
    layer.register_forward_hook(lambda *_: calls.append(1))
    with nn.modules.module.register_module_forward_hook(print):
        assert len(internals.forward_hooks_of(layer)) == 4 and internals.forward_hooks_of(module) == [print]
    internals.remove_forward_hooks(layer, lambda hook: hook is pytest.fail)
    layer(torch.ones(2))
    assert calls == [1]


def test_a_function_applied_directly_is_differentiated():
    class Negated(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: -x)
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    out = internals.direct_apply(Negated)(x := torch.ones((), requires_grad=True))
    assert (out.item(), torch.autograd.grad(out, x)[0].item()) == (-1, 3)


def test_hooks_on_saved_tensors_are_seen():
    with torch.autograd.graph.save_on_cpu():
        assert internals.saved_tensors_have_hooks()
    assert not internals.saved_tensors_have_hooks()


def test_a_borrowed_tensor_shares_memory_and_does_not_keep_it(device):
    t = torch.zeros(2, 4, dtype=torch.uint8, device=device)
    words, storage = internals.borrowed(t, torch.int32), weakref.ref(t.untyped_storage())
    words[1] = -1
    assert t.tolist() == [[0] * 4, [255] * 4]
    del t
    assert storage() is None


def test_the_parts_of_attention():
    joined, apart = nn.MultiheadAttention(4, 2), nn.MultiheadAttention(4, 2, kdim=2)
    assert internals.has_joined_projections(joined) and not internals.has_joined_projections(apart)
    assert type(joined.out_proj) is internals.AttentionOutput
    assert set(internals.ATTENTION_PROJECTIONS) <= set(F.multi_head_attention_forward.__code__.co_names)


def test_the_collectives():
    importlib.import_module("torch.distributed.tensor")
    for name in (internals.SCATTER, internals.BROADCAST, internals.ALL_GATHER, *internals.WAITS):
        namespace, op = name.split("::")
        assert hasattr(getattr(torch.ops, namespace), op), name


@pytest.mark.parametrize("module, owner, name", SHARDING_METHODS)
def test_each_method_that_shards(module, owner, name):
    method = inspect.getattr_static(getattr(importlib.import_module(module), owner), name)
    assert isinstance(method, types.FunctionType | classmethod)


def test_the_state_of_fsdp():
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        layer, mesh = nn.Linear(4, 2, bias=False), dist.device_mesh.init_device_mesh("cpu", (1,))
        importlib.import_module("torch.distributed.fsdp").fully_shard(layer, mesh=mesh)
        layer.set_requires_gradient_sync(False)
        layer(torch.ones(4)).sum().backward()
    finally:
        dist.destroy_process_group()
    [group] = internals.fsdp_groups(layer)
    [param] = group.fsdp_params
    assert isinstance(param, internals.fsdp_param_class()) and not internals.fsdp_is_gathering(group)
    place = internals.fsdp_place(param)
    assert (place.module, internals.fsdp_name(param), internals.fsdp_whole_shape(param)) == (layer, "weight", (2, 4))
    assert torch.equal(getattr(param, internals.FSDP_SHARD_PROPERTY), internals.local_part(param.sharded_param))
    assert [gradient.tolist() for gradient in internals.fsdp_gradients(param)] == [[[1] * 4] * 2]
    internals.fsdp_find_hooks(param)
    assert internals.all_gather_input_class() is not None or torch.__version__ < (2, 16)


@pytest.fixture
def triton_internals(kernel_device):
    return importlib.import_module("mx_tensor.kernels.common.triton_internals")


def test_each_name_of_triton_and_what_the_kernels_take_from_it(triton_internals):
    found = {name: getattr(triton_internals, name) for name in triton_internals.NAMES}
    used = {
        (node.value.id, node.attr)
        for path, tree in SOURCES.items()
        if "kernels" in path.parts[-3:]
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in found
    }
    assert ("hopper", "warpgroup_mma") in used
    missing = {f"{name}.{attribute}" for name, attribute in used if not hasattr(found[name], attribute)}
    assert missing <= {"gl.inline_asm"}  # `wgmma.py` uses that only where it exists.


def test_a_name_of_triton_that_has_moved_is_named(triton_internals, monkeypatch):
    monkeypatch.setitem(triton_internals.NAMES, "barrier", ["triton:here", "triton.there"])
    with pytest.raises(CompileError, match=r"Triton \S+ has no triton:here or triton\.there"):
        _ = triton_internals.barrier


def nvidia_launcher(monkeypatch, launch, **fields):
    """Triton's own class, around `launch` in place of the function that it would build for a GPU."""
    from triton.backends.nvidia.driver import CudaLauncher

    monkeypatch.setattr("triton.runtime.driver", types.SimpleNamespace(active=None))
    launcher = object.__new__(CudaLauncher)
    vars(launcher).update(launch=launch, num_ctas=1, launch_cooperative_grid=False, launch_pdl=True, gsan_enabled=False)
    vars(launcher).update(
        global_scratch_size=0, global_scratch_align=1, profile_scratch_size=0, profile_scratch_align=1
    )
    vars(launcher).update(arg_annotations="annotations", kernel_signature="signature", **fields)
    return types.SimpleNamespace(run=launcher, function=1, packed_metadata=2)


@pytest.mark.parametrize("is_known", [True, False])
def test_a_launcher_passes_on_what_triton_would(is_known, triton_internals, monkeypatch):
    """If this fails, calls are still right, but each takes a slower way."""
    from triton.backends.nvidia import driver

    calls, encoded = [], []

    def encode(descriptor, metadata, *_):
        encoded.append(descriptor)
        return [f"{descriptor.name} as {metadata['swizzle']}", 3, 4, 4, 1]

    def in_c(*arguments):
        calls.append([list(each) if isinstance(each, tuple) else each for each in arguments])

    monkeypatch.setattr(driver, "make_tensordesc_arg", functools.wraps(driver.make_tensordesc_arg)(encode))
    monkeypatch.setattr(inspect, "isbuiltin", lambda function: is_known and function is in_c)
    kinds = ["*bf16", "tensordesc<bf16[8, 8]>", "constexpr", "tensordesc<bf16[8, 8]>", "i32"]
    launch = driver.wrap_handle_tensordesc(in_c, dict(enumerate(kinds)), [{"swizzle": 1}, {"swizzle": 2}])
    compiled = nvidia_launcher(monkeypatch, launch)
    first, second = (types.SimpleNamespace(name=name, block_shape=[8, 8]) for name in "ab")
    launcher = triton_internals.launcher_of(compiled, (5, 1, 1), (16, first, None, second), (9,))
    for _ in range(2):
        launcher.run(77, 16, *launcher.expand(1, first), None, *launcher.expand(3, second))
    assert len(encoded) == (2 if is_known else 4)
    compiled.run(5, 1, 1, 77, 1, 2, None, None, None, 16, first, None, second, 9)
    assert calls == [calls[-1]] * 3 and "b as 2" in str(calls[0])


def test_a_launcher_that_does_more_or_has_changed_is_not_skipped(triton_internals, monkeypatch):
    for fields, is_skipped in (({}, True), ({"global_scratch_size": 8}, False), ({"gsan_enabled": True}, False)):
        compiled = nvidia_launcher(monkeypatch, print, **fields)
        run = triton_internals.launcher_of(compiled, (1, 1, 1), (), ()).run
        assert inspect.getclosurevars(run).nonlocals["launch"] is (print if is_skipped else compiled.run)
    compiled.run = lambda grid, *args: None
    assert triton_internals.launcher_of(compiled, (1, 1, 1), (), ()) is None


@pytest.mark.gpu
@pytest.mark.hopper
def test_launches_reach_the_function_in_c():
    layer = quantized(torch.randn(72, 512).bfloat16(), None, "cuda", weight="mxfp4", backend="triton")
    layer(x := torch.randn(24, 512, device="cuda").bfloat16())
    matmul = Matmul(24, 72, 512, x.dtype, resolve(*layer.weight._spec.named_settings))
    plan = kernels.gemm_sm90._plan(x.device, matmul, (x.stride(), 256, 16))
    for launch in (plan.cast, plan.multiply):
        assert inspect.isbuiltin(inspect.getclosurevars(launch.launcher.run).nonlocals["launch"])


def test_allocating_and_viewing_without_the_dispatcher(device):
    home = torch.empty(0, device=device).device
    t = internals.allocator(home, torch.Size([2, 3, 4]), torch.int32)()
    assert (t.shape, t.stride(), t.dtype, t.device) == ((2, 3, 4), (12, 4, 1), torch.int32, home)
    assert internals.allocator(home, (0, 3), torch.uint8)().shape == (0, 3)
    view = internals.restrided(t.view(-1).copy_(torch.arange(24))[1:], (2, 2), (1, 4), 2)
    assert view.tolist() == [[3, 7], [4, 8]] and internals.base_of(view) is None


def test_a_bare_transpose_shares_the_version_and_holds_no_base():
    t = to_mx(torch.ones(3, 32), "mxfp4")
    alias = internals.bare_transpose(t)
    t.zero_()
    assert (type(alias), alias.shape, alias.stride(), vars(alias)) == (MXTensor, (32, 3), (1, 32), {})
    assert internals.version_of(alias) == internals.version_of(t) > 0 and t._use_count() == 1
