"""Every name of torch that is private or has moved. Other modules take them from here, and a test tries each."""

import functools
import importlib
import math
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd import forward_ad
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

# Tensor subclasses and the dispatcher.
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
throw_on_data_ptr = torch._C._set_throw_on_mutable_data_ptr
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
return_and_correct_aliasing = _python_dispatch.return_and_correct_aliasing
is_in_dispatch_mode = _python_dispatch.is_in_torch_dispatch_mode
without_autocast = torch._C._DisableAutocast
is_autocasting = torch._C._is_any_autocast_enabled
pytree = _pytree
schema_of = attrgetter("_schema")
version_of = attrgetter("_version")


def base_of(t: torch.Tensor) -> torch.Tensor | None:
    return t._base


_is_transforming, is_tracing = torch._C._are_functorch_transforms_active, torch._C._is_tracing
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_has_storage = torch._C._has_storage
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def ops_are_watched() -> bool:
    """Whether a call that went around the dispatcher would be missed by a mode, a transform or a tracer."""
    return is_in_dispatch_mode() or _is_transforming() or is_tracing() or forward_ad._current_level >= 0


def dispatcher_is_watched() -> bool:
    """As `ops_are_watched`, or by autocast."""
    return is_autocasting() or ops_are_watched()


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd.Function's `apply`, for when `ops_are_watched` is false. torch 2.11 has slow Python around it."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def saved_tensors_have_hooks() -> bool:
    return _top_hooks(True) is not None


def native_library_path() -> str:
    """Of a library that links against all of torch's."""
    return str(torch._C.__file__)


def has_values(grad: torch.Tensor) -> bool:
    """Autograd may give a batch of gradients, or a zero that it has not stored. Only the dispatcher can read those."""
    return _has_storage(grad) and not grad._is_zerotensor()


def version_witness(t: torch.Tensor) -> torch.Tensor:
    """For a wrapper subclass: a tensor that counts the same writes, and is good for nothing else."""
    with torch._C._DisableTorchDispatch():
        return t.detach()


def bare_transpose(t: torch.Tensor) -> Any:
    """`t.detach().t()` of a wrapper subclass, without its `__torch_dispatch__`, and so without its attributes."""
    with torch._C._DisableTorchDispatch():
        return torch.Tensor._make_subclass(type(t), t.t())


def is_composite(op: Any) -> bool:
    """The op's own method would also count decompositions in Python, and calling a kernel that is missing crashes."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def call_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def constant_when_compiled(function: Function) -> Function:
    """What torch.compiler.assume_constant_result does, but without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


DYNAMO_TENSORS = "torch._dynamo.variables.tensor"


def trace_property(dynamo_tensors: ModuleType, owner: type, name: str) -> None:
    """Has Dynamo record `t.name` as a call. It would take the getter's result for a constant or an input."""
    getter, variables = getattr(owner, name).fget, dynamo_tensors.TensorVariable
    other = getattr(variables, f"method_attr_{name}", lambda *_: None)

    def read(variable: Any, tracer: Any) -> Any:
        if not isinstance(variable.as_proxy().node.meta["example_value"], owner):
            return other(variable, tracer)
        from torch._dynamo.variables.builder import wrap_fx_proxy

        return wrap_fx_proxy(tracer, tracer.output.create_proxy("call_function", getter, (variable.as_proxy(),), {}))

    setattr(variables, f"method_attr_{name}", read)


DYNAMO_GRAPHS = "torch._dynamo.output_graph"


def rewrite_compiled_graphs(dynamo_graphs: ModuleType, rewrite: Callable[[torch.fx.Graph], None]) -> None:
    """Has Dynamo call `rewrite` on each finished graph, before it drops unused inputs. Exported graphs are left out."""
    drop_unused_inputs = dynamo_graphs.OutputGraph.remove_unused_graphargs

    @functools.wraps(drop_unused_inputs)
    def finish(output: Any) -> None:
        if not output.export and not torch.compiler.is_exporting():
            rewrite(output.graph)
        drop_unused_inputs(output)

    dynamo_graphs.OutputGraph.remove_unused_graphargs = finish


def traced_value(node: Any) -> Any:
    """What stood for a node's result while Dynamo traced it, or None."""
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else None


def function_being_traced() -> Any:
    """The one that Dynamo is running on fake tensors to learn the shape of its result, or None."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils and getattr(utils.get_current_node(), "target", None)


def is_plain_fake(t: Any) -> bool:
    """Not for a subclass, nor for what vmap and its kin wrap around a tensor."""
    return type(t) is torch._subclasses.FakeTensor and t.layout == torch.strided


def has_forward_gradients(graph: torch.fx.Graph) -> bool:
    is_inside = torch.autograd.forward_ad._current_level >= 0
    # By name, since the function's home differs between releases.
    return is_inside or any(getattr(node.target, "__name__", "") == "_enter_dual_level" for node in graph.nodes)


def share_static_address(source: torch.fx.Node, target: torch.fx.Node) -> None:
    """If CUDA graphs read the input `source` where it lies, as they do a parameter, they will not copy `target`."""
    if kind := source.meta["tensor_dict"].get("_dynamo_static_input_type"):
        target.meta["tensor_dict"].setdefault("_dynamo_static_input_type", kind)


def guard_by_attribute(nodes: list[torch.fx.Node], attribute: str) -> None:
    """Guards each of these subclass inputs by a tuple of constants that it holds, and no longer by __tensor_flatten__.

    Its type, shape, dtype and inner tensors stay guarded. All those checks run in C++.
    """
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.source import AttrSource, SubclassAttrListSource

    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
    sources = dict.fromkeys(node.meta["grapharg"].source for node in nodes)
    for guard in list(guards):
        source = guard.originating_source
        lists_parts = isinstance(source, SubclassAttrListSource) and source.base in sources
        if lists_parts or (guard.create_fn is GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH and source in sources):
            guards.inner.discard(guard)
    for source in sources:
        guards.add(AttrSource(source, attribute).make_guard(GuardBuilder.EQUALS_MATCH))


# Ops.
grouped_mm = torch._grouped_mm
scaled_mm = torch._scaled_mm
GROUPED_MM = torch.ops.aten._grouped_mm
TO_COPY = torch.ops.aten._to_copy
UNSAFE_VIEW = torch.ops.aten._unsafe_view
PIN_MEMORY = torch.ops.aten._pin_memory
CAN_SHALLOW_COPY = torch.ops.aten._has_compatible_shallow_copy_type
FUSED_MATMULS = (
    torch.ops.aten._addmm_activation,
    torch.ops.aten._native_multi_head_attention,
    torch.ops.aten._transformer_encoder_layer_fwd,
)
# By name, since some exist only once torch.distributed.tensor is imported, and some builds have none.
SCATTER, BROADCAST = "c10d::scatter_", "c10d::broadcast_"
ALL_GATHER = "_c10d_functional::all_gather_into_tensor"
WAITS = ("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")


def wait_for_collective(t: torch.Tensor) -> torch.Tensor:
    return torch.ops._c10d_functional.wait_tensor(t)


# A launch cannot afford the public forms. Builds for CPUs have only those.
current_cuda_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_cuda_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream)
# Inductor's own forms, which skip the dispatcher. The first takes plain tuples, and allocates on the current device.
empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
restrided = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
"""`t.as_strided(shape, strides)`, unchecked, and no view to autograd. A last argument adds to the offset of `t`."""


def borrowed(t: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor on the memory of a contiguous `t`. It does not own that, and serves only while something does."""
    storage = torch._C._construct_storage_from_data_pointer(t.data_ptr(), t.device, t.nbytes)
    return t.new_empty(0, dtype=dtype).set_(storage)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) or 1 for axis in range(len(shape)))


def allocator(device: torch.device, shape: Sequence[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Gives empty contiguous tensors, on a GPU in less host time than `torch.empty`."""
    shape, strides, index = tuple(shape), contiguous_strides(shape), device.index
    anywhere = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type != "cuda":
        return anywhere
    return lambda: empty_strided_cuda(shape, strides, dtype) if current_cuda_device() == index else anywhere()


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """For a CUDA graph whose capture has failed. Raises a RuntimeError if torch has seen to that."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


# Modules.
AttentionOutput = NonDynamicallyQuantizableLinear
ATTENTION_PROJECTIONS = ("_in_projection", "_in_projection_packed")
"""The functions of torch.nn.functional through which multi_head_attention_forward calls `linear`."""
COMPILED_CHILD = "_orig_mod"
"""The name under which torch.compile's wrapper holds a module."""
# A module's own tables, not copies.
parameters_of, buffers_of, children_of = map(attrgetter, ("_parameters", "_buffers", "_modules"))
unsaved_buffers_of = attrgetter("_non_persistent_buffers_set")


def has_joined_projections(attention: Any) -> bool:
    """A function, since the compiler cannot trace an attrgetter."""
    return attention._qkv_same_embed_dim


def forward_hooks_of(module: nn.Module) -> list[Any]:
    """With pre-hooks, and those of all modules."""
    every = nn.modules.module
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        every._global_forward_pre_hooks,
        every._global_forward_hooks,
    )
    return [hook for table in tables for hook in table.values()]


def remove_forward_hooks(module: nn.Module, is_unwanted: Callable[[Any], bool]) -> None:
    """Without their handles. It also takes pre-hooks."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if is_unwanted(hook):
                del hooks[key]
    for key in module._forward_pre_hooks_with_kwargs.keys() - module._forward_pre_hooks.keys():
        del module._forward_pre_hooks_with_kwargs[key]


# DTensor and FSDP2, which are slow to import, and which some builds lack.
_PLACEMENTS, _FSDP_PARAM = "torch.distributed.tensor.placement_types", "torch.distributed.fsdp._fully_shard._fsdp_param"
_CUTS = ("_shard_tensor", "_split_tensor", "_select_split_tensor", "_to_replicate_tensor")
SHARDING_METHODS: dict[str, dict[str, tuple[str, ...]]] = {
    _PLACEMENTS: {
        "Shard": (*_CUTS, "_to_new_shard_dim"),
        "_StridedShard": _CUTS,
        "Replicate": ("_make_replicate_tensor",),
    },
    _FSDP_PARAM: {"FSDPParam": ("_init_sharded_param", "reset_sharded_param")},
}
"""By module and class, the methods that cut a tensor into shards, pad them, send them and join them."""
FSDP_SHARD_PROPERTY = "_sharded_local_tensor"
"""Of an FSDPParam: the tensor on which it looks for the hooks of an all-gather."""
fsdp_place = attrgetter("_module_info")
fsdp_name = attrgetter("_param_fqn")
fsdp_whole_shape = attrgetter("_orig_size")


def local_part(t: torch.Tensor) -> Any:
    """This rank's shard of a DTensor, and any other tensor itself."""
    return getattr(t, "_local_tensor", t)


def fsdp_param_class() -> Any:
    return importlib.import_module(_FSDP_PARAM).FSDPParam


def fsdp_groups(module: Any) -> list[Any]:
    """The parameter groups of an FSDPModule. torch 2.11 has at most one."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def fsdp_is_gathering(group: Any) -> bool:
    return group._all_gather_result is not None


def fsdp_find_hooks(param: Any) -> None:
    param._init_extensions()


def fsdp_tensor_parallel_spec(param: Any) -> Any:
    return getattr(param, "_unsharded_dtensor_spec", None) or param._tp_spec


def fsdp_gradients(param: Any) -> list[torch.Tensor]:
    """Those that wait to be reduced. In torch 2.16 the two places hold the same one."""
    whole = getattr(param, "_unsharded_param", None)
    gradients = getattr(param, "unsharded_accumulated_grad", None), None if whole is None else whole.grad
    return list({id(gradient): gradient for gradient in gradients if gradient is not None}.values())


@functools.cache
def all_gather_input_class() -> Any:
    """FSDP2's record for a payload of any size, from torch 2.16 on. Otherwise None."""
    return getattr(importlib.import_module(_FSDP_PARAM), "AllGatherInput", None)
