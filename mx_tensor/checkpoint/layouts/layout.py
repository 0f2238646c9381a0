"""The record that describes a layout, and what its functions take and give."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from ...numerics.formats import DENSE_DTYPES, as_format
from ...numerics.parts import Parts, stored_lengths
from ...numerics.tensor_scale import check_values, spread
from ...tensor.core import MXTensor
from ...tensor.spec import Spec
from ...workflow.layers.holders import Layer, layers_of
from ..files.shards import Shards

Tensors = dict[str, torch.Tensor]
Json = dict[str, Any]
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DENSE_DTYPES}


class Packed(NamedTuple):
    """Where a layout keeps one MXTensor. The stored parts have the block axis last."""

    parts: tuple[str, ...]
    """Their names in the files, in the order that `assemble` takes them."""
    spec: Spec
    dtype: torch.dtype
    shape: tuple[int, ...]
    arrange: Callable[[torch.Tensor, torch.Tensor], Parts] | None = None
    """From the stored elements and scales to packed ones and a byte for each block, if they are not that already."""
    divides: bool | None = False
    """Whether the tensor scales are divisors. None if their signs say so, as in memory."""
    implied: tuple[int, ...] = ()
    """The places among the parts, 2 or 3, of tensor scales that are 1, and have no name since they are not stored."""

    @property
    def other_axes(self) -> tuple[int, ...]:
        return self.shape[: self.spec.axis] + self.shape[self.spec.axis + 1 :]

    @property
    def lengths(self) -> tuple[int, int]:
        """Bytes of elements, and of scales, along the block axis."""
        return stored_lengths(self.shape[self.spec.axis], as_format(self.spec.format), self.spec.block_size)

    def assemble(self, data: torch.Tensor, scale: torch.Tensor, *floats: torch.Tensor) -> MXTensor:
        blocks = self.arrange(data, scale) if self.arrange else Parts(data, scale)
        blocks = blocks.map(lambda part, n: part.view(torch.uint8).view(*self.other_axes, n), self.lengths)
        parts = [*(part.movedim(-1, self.spec.axis) for part in blocks), *self.tensor_scales(*floats)]
        return MXTensor(parts, self.spec, self.dtype, self.shape)

    def tensor_scales(self, *stored: torch.Tensor) -> list[torch.Tensor]:
        """The parts after the first two, as an MXTensor holds them."""
        named = list(zip(self.parts[2:], stored, strict=True))
        for place in self.implied:
            named.insert(place - 2, ("", torch.ones((), device="cpu")))
        rows = (self._for_each_row(*each, is_weights=index == 0) for index, each in enumerate(named))
        return [part.movedim(-1, self.spec.axis) for part in rows]

    def _for_each_row(self, name: str, stored: torch.Tensor, is_weights: bool) -> torch.Tensor:
        """A stored tensor scale is one value, one for each expert, or has as many axes as the other parts."""
        values, shape = stored.float(), (*self.other_axes, 1)
        # Other tools give a weight of zeros a scale of zero.
        may_be_zero = is_weights and not self.divides
        check_values(values.abs() if self.divides is None else values, name, may_be_zero)
        if (part := spread(-values if self.divides else values, shape)) is None:
            raise ValueError(
                f"{name} has shape {tuple(stored.shape)}, which does not fit a weight of {self.shape}; "
                "fetch or save the checkpoint again"
            )
        return part


class Decoded(NamedTuple):
    """Where a layout keeps a quantized weight that no MXTensor can hold. It is read as a dense one."""

    parts: tuple[str, ...]
    dtype: torch.dtype
    shape: tuple[int, ...]
    decode: Callable[..., torch.Tensor]
    """From the stored tensors to float32."""
    reason: str
    """For a warning, to follow "this weight has"."""


class Contents(NamedTuple):
    """What a layout finds in a checkpoint. Any tensor that it does not name is dense."""

    weights: Mapping[str, Packed | Decoded]
    ties: dict[str, str]
    """For each tied name, the one that is stored."""
    skipped: Collection[str] = ()
    """Stored tensors that are of no use here, such as the scales of a KV cache."""
    caveats: Sequence[str] = ()
    """Warnings, of what mx_tensor does otherwise than the checkpoint's own engines."""


class Export(NamedTuple):
    """A transformers model that is about to be written. Its tensors may be on the meta device."""

    model: Any
    tensors: Tensors
    """By the model's names, and tied ones only by their first."""
    stored: Tensors
    """In the checkpoint's names and shapes."""
    ties: dict[str, str]


def _only_read(*_: Any) -> NoReturn:
    raise ValueError("this layout is only read; write the layout mx_tensor or compressed-tensors")


class Layout(NamedTuple):
    name: str
    help: str
    """For `--layout`, to follow the name."""
    quant_method: str
    """By which a config's quantization_config names it."""
    read: Callable[[Shards, Json], Contents | tuple[dict[str, Packed], dict[str, str]]]
    """From the files and the whole config. It may give just the first two fields of Contents."""
    flatten: Callable[[str, MXTensor], Tensors] = _only_read
    quantization_config: Callable[[Export], Json] = _only_read
    """Raises for what the layout cannot express, and warns of what its other readers would get wrong."""
    metadata: Callable[[Tensors, dict[str, str] | None], dict[str, str]] = lambda tensors, ties: {}
    recognises: Callable[[Shards, Json], bool] = lambda shards, config: False
    """Asked of a checkpoint whose config has no quant_method."""
    scale_suffixes: tuple[str, ...] = ()
    """How the names of its scales end, so that transformers is not left to drop them when the config is lost."""
    own_files: tuple[str, ...] = ()
    own_fields: tuple[str, ...] = ()
    """The files, and fields of the config, that describe it besides quantization_config. A conversion drops them."""
    packs: str = "*"
    """The pattern of the layers that `mx-tensor quantize` packs."""
    splits_experts: bool = False
    """Whether it has a matrix for each expert, even where the model's own checkpoint has a stack."""
    other_methods: tuple[str, ...] = ()
    """Its other names as a quant_method."""
    beside: Callable[[str, MXTensor], Tensors] = lambda name, t: {}
    """What `flatten` gives besides a tensor's own parts, which a size must allow for."""

    @property
    def is_written(self) -> bool:
        return self.flatten is not _only_read

    def dense_layers(self, model: torch.nn.Module) -> list[Layer]:
        """Those that it stores dense even if they are packed, so that the rest of the model can still be written."""
        return [layer for layer in layers_of(model) if self.splits_experts and layer.kind.has_own_form]

    def unpacking(self, model: torch.nn.Module, tensors: Tensors, device: str) -> Tensors:
        """The model's `tensors`, with those of `dense_layers` dequantized on `device`."""
        own = {layer.full_name: tensors.get(layer.full_name) for layer in self.dense_layers(model)}
        return tensors | {name: t.dequantize().to(device) for name, t in own.items() if isinstance(t, MXTensor)}


def read_only(name: str, **fields: Any) -> Layout:
    return Layout(name, "", **fields)


def quantization_of(config: Json) -> Any:
    return config.get("quantization_config") or {}


def dtype_of(config: Json) -> torch.dtype:
    return DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), torch.bfloat16)


def refuse_dense_twin(name: str, parts: Container[str], shards: Shards) -> None:
    """For a packed tensor, some of whose `parts` the checkpoint has. One of them may go by its own name."""
    if name in shards.tensors and name not in parts:
        raise ValueError(f"the checkpoint has {name} both dense and packed; remove the stale one")


def reshaped(tensors: Tensors, stored: Tensors) -> list[str]:
    """The packed tensors that were more than renamed on their way into a checkpoint."""
    kept = {id(t) for t in stored.values()}
    return [name for name, t in tensors.items() if isinstance(t, MXTensor) and id(t) not in kept]


def stored_parts(t: MXTensor) -> Parts:
    return t._parts.map(lambda part: part.movedim(t.axis, -1).contiguous())
