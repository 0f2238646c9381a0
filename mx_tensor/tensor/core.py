"""MXTensor: the storage, and the protocols by which torch takes it apart."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling, is_exporting

from ..backends import ops
from ..numerics.formats import Format, FormatLike, as_format, block_size_for, check_dense_dtype
from ..numerics.hadamard import check_size
from ..numerics.parts import NAMES, Parts, stored_lengths
from ..numerics.tensor_scale import compact, multiplier
from ..torch_internals import (
    is_fake,
    is_tracing,
    local_part,
    make_wrapper_subclass,
    throw_on_data_ptr,
    version_witness,
    without_subclass_functions,
)
from . import fsdp
from .checks import check_axis, check_floats, check_parts, checked_tensor_scale
from .geometry import meta_twin
from .spec import Spec, Window
from .table import ANY_OTHER_OP, ATEN_HANDLERS, SHORTCUTS

PICKLE_VERSIONS = (1, 2, 3)
_ATTRIBUTES = [f"_{name}" for name in NAMES]
_PICKLED_NAMES = ("qdata", *NAMES[1:])


class MXTensor(torch.Tensor):
    """A tensor stored as MX blocks: packed elements, and one scale for each block.

    Make one with `to_mx` or `MXTensor.from_parts`. Its shape, strides, dtype and device are those of the dense
    tensor that it stands for.
    """

    # torch.compile wants an attribute for each part.
    _data: torch.Tensor
    _scale: torch.Tensor
    _tensor_scale: torch.Tensor | None
    _activation_scale: torch.Tensor | None
    _spec: Spec
    _witness: tuple[int, Any] = 0, None

    @staticmethod
    def __new__(
        cls: type["MXTensor"],
        parts: Any,
        spec: Any = None,
        dtype: Any = None,
        shape: Sequence[int] = (),
        stride: Sequence[int] | None = None,
        storage_offset: int | None = None,
        *,
        requires_grad: bool = False,
    ) -> Any:
        if spec is None:
            if not isinstance(parts, MXTensor):
                raise TypeError(
                    "make an MXTensor with to_mx or MXTensor.from_parts. If a library is putting a plain value in a "
                    "packed weight's place, as accelerate's offload to disk does, call dequantize_ first"
                )
            # Libraries that move weights, such as accelerate, rebuild each as type(old)(new, requires_grad=...).
            return torch.nn.Parameter(parts, requires_grad)
        self = make_wrapper_subclass(
            cls, shape, strides=stride, storage_offset=storage_offset, dtype=dtype, device=parts[0].device
        )
        # Code that goes around the dispatcher then gets an error, where it would follow a null pointer.
        throw_on_data_ptr(self)
        self._hold(parts, spec)
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def _hold(self, parts: Sequence[Any], spec: Spec) -> None:
        padded: list[Any] = [*parts, None, None]
        self._data, self._scale, self._tensor_scale, self._activation_scale = padded[:4]
        self._spec = spec

    @property
    def _parts(self) -> Parts:
        return Parts(self._data, self._scale, self._tensor_scale, self._activation_scale)

    def _version_witness(self) -> torch.Tensor:
        """Counts the writes to this tensor's present parts, even after Module.to has given it others."""
        owner, witness = self._witness
        # Libraries copy a parameter's attributes to another.
        if owner != id(self):
            _, witness = self._witness = id(self), version_witness(self)
        return witness

    @staticmethod
    def from_parts(
        qdata: torch.Tensor,
        scale: torch.Tensor,
        format: FormatLike,
        dtype: torch.dtype = torch.bfloat16,
        shape: Sequence[int] | None = None,
        axis: int = -1,
        block_size: int | None = None,
        *,
        tensor_scale: torch.Tensor | float | None = None,
        hadamard: int | None = None,
    ) -> "MXTensor":
        """Wraps existing elements and scales, without copying them.

        `qdata` has the format's storage dtype or is uint8; `scale` is float8_e8m0fnu or uint8. `shape` is needed
        only when the last block is short. `block_size` is 32 if left out.

        nvfp4 has blocks of 16, a `scale` of float8_e4m3fn, and needs `tensor_scale`: one, or one for each expert.
        `hadamard` says that the parts hold values which were rotated in groups of that many.
        """
        fmt = as_format(format)
        block_size = block_size_for(fmt, block_size)
        check_dense_dtype(dtype, "dtype")
        shape = check_parts(qdata, scale, fmt, shape, axis, block_size)
        spec = Spec(fmt.value, check_axis(axis, qdata.ndim), block_size, fmt.best_rounding.value, hadamard=hadamard)
        check_size(hadamard, shape[spec.axis])
        blocks = [part.detach().view(torch.uint8) for part in (qdata, scale)]
        return MXTensor([*blocks, *checked_tensor_scale(tensor_scale, fmt, scale, spec.axis)], spec, dtype, shape)

    @property
    def format(self) -> Format:
        """Equal to its full name, such as "mxfp8_e4m3"."""
        return as_format(self._spec.format)

    @property
    def block_size(self) -> int:
        """The number of values that share a scale."""
        return self._spec.block_size

    @property
    def hadamard(self) -> int | None:
        """The size of the groups in which `qdata` and `scale` are rotated, or None. The tensor's own values are not."""
        return self._spec.hadamard

    @property
    def axis(self) -> int:
        """The axis along which blocks run, counted from 0."""
        self._require_whole_blocks("axis")
        return self._spec.axis

    @property
    def qdata(self) -> torch.Tensor:
        """The elements: float8 or int8, or packed uint8 for fp6 and fp4. Shares this tensor's memory."""
        self._require_whole_blocks("qdata")
        return self._data.view(self.format.storage_dtype)

    @property
    def scale(self) -> torch.Tensor:
        """One float8_e8m0fnu for each block, or a float8_e4m3fn in nvfp4. Shares this tensor's memory."""
        self._require_whole_blocks("scale")
        return self._scale.view(self.format.scale_type.dtype)

    @property
    def tensor_scale(self) -> torch.Tensor | None:
        """A copy of the float32 by which nvfp4 multiplies every block's scale. None in the other formats.

        It is a scalar, or [experts, 1, 1] for a stack. There is one for each row where rows differ, as after joining
        two tensors, and inside a compiled function.
        """
        if self._tensor_scale is None:
            return None
        self._require_whole_blocks("tensor_scale")
        is_traced = is_compiling() or is_fake(self._tensor_scale)
        return multiplier(self._tensor_scale if is_traced else compact(self._tensor_scale))

    def _require_whole_blocks(self, attribute: str) -> None:
        if self._spec.window is not None:
            raise RuntimeError(
                f"this view cuts across MX blocks, so it has no {attribute} of its own; "
                "use its base, or to_mx(view, ...) to form new blocks"
            )

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The values as a new plain tensor, saturating at the largest finite `dtype`."""
        dtype = self.dtype if dtype is None else dtype
        check_dense_dtype(dtype, "dtype")
        spec = self._spec
        shape = self.shape if spec.window is None else spec.window.base_shape
        data, scale, *floats = (part.movedim(spec.axis, -1) for part in self._parts[:3])
        values = ops.dequantize(data, scale, spec.tagged_format, shape[spec.axis], dtype, *floats)
        values = values.movedim(-1, spec.axis)
        if spec.window is None:
            if self.is_contiguous():
                return values.contiguous()
            stride = torch.empty_like(meta_twin(self)).stride()
            return values if values.stride() == stride else values.new_empty_strided(shape, stride).copy_(values)
        # An expanded axis holds each value once.
        distinct = values[tuple(slice(None) if step else slice(1) for step in spec.window.base_stride)]
        base = distinct.new_empty_strided(distinct.shape, spec.window.base_stride).copy_(distinct)
        return base.as_strided(self.shape, self.stride(), spec.window.offset).clone()

    def tolist(self) -> Any:
        """The dequantized values."""
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy of the dequantized values. It is read-only, since a write could not reach the tensor."""
        values = self.dequantize().numpy(force=force)
        values.flags.writeable = False
        return values

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        spec = self._spec
        fields = [spec.format, f"shape={tuple(self.shape)}", f"dtype={self.dtype}", f"device='{self.device}'"]
        fields += [f"axis={spec.axis}" if spec.window is None else "view across blocks"]
        fields += [f"block_size={spec.block_size}"]
        if spec.hadamard is not None:
            fields += [f"hadamard={spec.hadamard}"]
        if spec.activation is not None:
            rule = spec.activation_rounding
            if as_format(spec.activation).has_tensor_scale:
                rule = "per token" if self._activation_scale is None else "calibrated"
            fields += [f"activation={spec.activation}/{rule}"]
        if spec.backend != "auto":
            fields += [f"backend={spec.backend}"]
        return f"MXTensor({', '.join(fields)})"

    def __format__(self, format_spec: str) -> str:
        return format(self.dequantize(), format_spec) if self.ndim == 0 else object.__format__(self, format_spec)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Spec, torch.dtype, int]]:
        # torch passes back the shape and strides, but needs the offset too to rebuild a view that a graph returns.
        # It can run several times for each call of a compiled function, so its reads skip __torch_function__.
        with without_subclass_functions():
            count = 2 if self._tensor_scale is None else len(self._parts)
            return _ATTRIBUTES[:count], (self._spec, self.dtype, int(self.storage_offset()))

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, torch.Tensor],
        context: tuple[Spec, torch.dtype, int],
        shape: Sequence[int],
        stride: Sequence[int],
    ) -> "MXTensor":
        spec, dtype, storage_offset = context
        return MXTensor([parts[name] for name in _ATTRIBUTES[: len(parts)]], spec, dtype, shape, stride, storage_offset)

    def _stable_hash_for_caching(self) -> str:
        """Keys torch.compile's disk cache."""
        layouts = [(t.shape, t.stride(), t.storage_offset()) for t in (self, *self._parts)]
        return repr((self._spec, self.dtype, self.device, self.requires_grad, layouts))

    def _with_spec(self, spec: Spec) -> "MXTensor":
        return MXTensor(self._parts, spec, self.dtype, self.shape, self.stride())

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "MXTensor":
        """A tensor like this one, on `function` of each part."""
        return MXTensor(self._parts.map(function), self._spec, self.dtype, self.shape, self.stride())

    def _stored_lengths(self, length: int) -> tuple[int, ...]:
        """Of each part, along the block axis."""
        return (*stored_lengths(length, self.format, self.block_size), 1, 1)[: len(self._parts)]

    def _zeros(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "MXTensor":
        """Zeros with this tensor's settings."""
        axis = self.axis
        parts = [
            torch.zeros(*shape[:axis], *shape[axis + 1 :], length, dtype=part.dtype, device=device).movedim(-1, axis)
            for part, length in zip(self._parts, self._stored_lengths(shape[axis]), strict=True)
        ]
        return MXTensor(parts, self._spec.alone, dtype, shape)

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Sequence[int], module: Any, mp_policy: Any
    ) -> tuple[tuple[Any], Any]:
        """FSDP2's hook: the bytes of this shard, padded to those of the first."""
        if self.shape[1:] != outer_size[1:]:
            raise ValueError(
                "fully_shard gathers packed weights only along axis 0; give Shard(0) in shard_placement_fn"
            )
        ranks, shard = mesh.size(), self
        shape = (-(-outer_size[0] // ranks), *outer_size[1:])
        if shape != self.shape:
            shard = self._zeros(shape, self.dtype, self.device)
            shard._parts.map(lambda padded, part: padded[: len(part)].copy_(part), self._parts)
        parts = shard._parts
        return (fsdp.wrap(parts, shape),), (outer_size, ranks, [(part.shape, part.dtype) for part in parts])

    def fsdp_post_all_gather(
        self, outputs: Sequence[torch.Tensor], metadata: Any, dtype: torch.dtype, *, out: torch.Tensor | None = None
    ) -> tuple["MXTensor", Parts]:
        """FSDP2's hook: the whole weight, still packed, and the memory to free when it reshards."""
        (gathered,), (shape, ranks, kinds) = outputs, metadata
        whole: Any = self._zeros(shape, dtype, gathered.device) if out is None else local_part(out)
        parts = whole._parts
        for part, joined in zip(parts, fsdp.joined(gathered, ranks, kinds, self.axis), strict=True):
            # Through .data, or autograd would take a saved weight for overwritten.
            part.data.copy_(joined[: len(part)])
        fsdp.release(gathered)
        return whole, parts

    def __deepcopy__(self, memo: dict[int, Any]) -> "MXTensor":
        # As with plain tensors, expanded axes stay so, and views copied together still share their memory.
        twin: Any = self._map(lambda part: copy.deepcopy(part, memo))
        is_parameter = isinstance(self, torch.nn.Parameter)
        twin = torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin.requires_grad_(self.requires_grad)
        others = {key: value for key, value in vars(self).items() if key not in (*vars(twin), "_witness")}
        vars(twin).update(copy.deepcopy(others, memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        # The backend stays out: it belongs to the machine that runs the tensor, not to the one that saved it.
        spec = self._spec
        state = {
            "version": spec.stored_version,
            **dict(zip(_PICKLED_NAMES, self._parts, strict=False)),
            "format": spec.format,
            "axis": spec.axis,
            "block_size": spec.block_size,
            "rounding": spec.rounding,
            "activation": spec.activation,
            "activation_rounding": spec.activation_rounding,
            "window": spec.window and tuple(spec.window),
            "dtype": self.dtype,
            "shape": tuple(self.shape),
            "stride": self.stride(),
            "is_parameter": isinstance(self, torch.nn.Parameter),
            "requires_grad": self.requires_grad,
        }
        if spec.shares_tensor_scale:
            state["shares_tensor_scale"] = True
        if spec.hadamard is not None:
            state["hadamard"] = spec.hadamard
        if is_fake(self._data):
            # Not a save: torch 2.11 keys its compile cache by pickling, and a graph does depend on the backend.
            state["cache_key"] = self._stable_hash_for_caching()
        return _rebuild, (state,)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # After a graph break, Dynamo traces this method. It has to be kept from the tables, which it cannot follow.
        is_eager = not is_compiling()
        # Before the shortcuts, whose own calls do not come back here.
        if is_tracing() if is_eager else is_exporting():
            ops.refuse_onnx_export()
        with without_subclass_functions():
            if is_eager and (shortcut := SHORTCUTS.get(func)):
                result = shortcut(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with without_subclass_functions():
            result = ATEN_HANDLERS[op](op, *args, **kwargs) if op in ATEN_HANDLERS else NotImplemented
            return ATEN_HANDLERS[ANY_OTHER_OP](op, *args, **kwargs) if result is NotImplemented else result


def _rebuild(state: dict[str, Any]) -> torch.Tensor:
    """Unpickles an MXTensor. Saved files name this function, so it cannot move."""
    if state["version"] not in PICKLE_VERSIONS:
        raise RuntimeError(
            f"this MXTensor was saved in format version {state['version']}, and this mx_tensor reads up to "
            f"version {PICKLE_VERSIONS[-1]}; upgrade mx_tensor"
        )
    window = state["window"] and Window(*state["window"])
    base_shape = window.base_shape if window else state["shape"]
    floats = [state[name] for name in _PICKLED_NAMES[2:] if name in state]
    given = {name: state[name] for name in ("qdata", "scale", "format", "dtype", "axis", "block_size")}
    given["hadamard"] = state.get("hadamard")
    base = MXTensor.from_parts(**given, shape=base_shape, tensor_scale=1.0 if floats else None)
    check_floats(floats, base._tensor_scale)
    settings = {name: state[name] for name in ("rounding", "activation", "activation_rounding")}
    settings["shares_tensor_scale"] = state.get("shares_tensor_scale", False)
    spec = base._spec._replace(**settings, window=window)
    tensor = MXTensor([*base._parts.blocks, *floats], spec, base.dtype, state["shape"], state["stride"])
    if state["is_parameter"]:
        return torch.nn.Parameter(tensor, state["requires_grad"])
    return tensor.requires_grad_(state["requires_grad"])
