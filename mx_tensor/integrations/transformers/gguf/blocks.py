"""Tensors as the bytes of GGML's types, with every value kept."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType

from ....checkpoint.layouts.layout import stored_parts
from ....numerics.formats import DENSE_DTYPES, Format
from ....tensor.core import MXTensor

_CURE = "Quantize it to mxfp4 in blocks of 32, leave it dense, or use the layout mx_tensor"


class Encoding(NamedTuple):
    type: GGMLQuantizationType
    file_type: LlamaFileType
    """The label of a file that holds mostly this."""
    rows: Callable[..., torch.Tensor]
    """The tensor as uint8, with its last axis in bytes."""
    block_size: int | None = None


def _halves_paired(data: torch.Tensor, block_size: int) -> torch.Tensor:
    """Our byte holds two neighbours. GGML's holds an element of the block's first half, and one of its second."""
    codes = torch.stack([data & 0xF, data >> 4], -1).view(*data.shape[:-1], -1, 2, block_size // 2)
    return codes[..., 0, :] | (codes[..., 1, :] << 4)


def _mxfp4_rows(t: MXTensor) -> torch.Tensor:
    parts = stored_parts(t)
    return torch.cat([parts.scale[..., None], _halves_paired(parts.data, 32)], -1).flatten(-2)


def _nvfp4_rows(t: MXTensor) -> torch.Tensor:
    """Four scales, and then their four blocks. The tensor scale is a tensor of its own."""
    parts = stored_parts(t)
    codes = _halves_paired(parts.data, 16).view(*t.shape[:-1], -1, 32)
    return torch.cat([parts.scale.unflatten(-1, (-1, 4)), codes], -1).flatten(-2)


def _int8_steps(t: MXTensor) -> torch.Tensor:
    """What a code of 1 stands for in each block. One that has only zeros takes any."""
    parts = stored_parts(t)
    is_used = parts.data.unflatten(-1, (-1, 32)).ne(0).any(-1)
    return t.format.scale_type.values(parts.scale).double() / 64 * is_used


def _q8_0_rows(t: MXTensor) -> torch.Tensor:
    steps = _int8_steps(t).half()[..., None].view(torch.uint8)
    return torch.cat([steps, stored_parts(t).data.unflatten(-1, (-1, 32))], -1).flatten(-2)


def _dense(name: str, dtype: torch.dtype, file_type: LlamaFileType) -> Encoding:
    return Encoding(GGMLQuantizationType[name], file_type, lambda t: t.to(dtype).contiguous().view(torch.uint8))


_PACKED = {
    # The one label that names MXFP4, which llama.cpp only prints.
    Format.mxfp4: Encoding(GGMLQuantizationType.MXFP4, LlamaFileType.MOSTLY_MXFP4_MOE, _mxfp4_rows, 32),
    Format.nvfp4: Encoding(GGMLQuantizationType.NVFP4, LlamaFileType.MOSTLY_NVFP4, _nvfp4_rows, 16),
    Format.mxint8: Encoding(GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0, _q8_0_rows, 32),
}
_DENSE = {
    torch.bfloat16: _dense("BF16", torch.bfloat16, LlamaFileType.MOSTLY_BF16),
    torch.float16: _dense("F16", torch.float16, LlamaFileType.MOSTLY_F16),
    torch.float32: _dense("F32", torch.float32, LlamaFileType.ALL_F32),
}


def encodings_of(name: str, t: torch.Tensor, needs_float32: bool) -> list[Encoding]:
    """Those that hold `t` exactly, the best first. Raises if none does."""
    if isinstance(t, MXTensor):
        if reason := _why_inexpressible(t):
            raise ValueError(f"the gguf layout cannot hold {name}: {reason}")
        return [_PACKED[t.format]]
    if t.dtype not in DENSE_DTYPES:
        raise ValueError(f"the gguf layout cannot hold {name}: it is {t.dtype}, without scales. {_CURE}")
    if not t.isfinite().all():
        raise ValueError(f"the gguf layout cannot hold {name}: it holds NaN or Inf. Repair the weight")
    # A model is often widened to run on a CPU, which should not double its file.
    dtypes = [torch.float32] if needs_float32 else [t.dtype] if t.element_size() == 2 else list(_DENSE)
    exact = [_DENSE[dtype] for dtype in dtypes if dtype == t.dtype or torch.equal(t.to(dtype).to(t.dtype), t)]
    if not exact:
        raise ValueError(f"the gguf layout cannot hold {name}: llama.cpp runs no float64. Cast the model to float32")
    return exact


def _why_inexpressible(t: MXTensor) -> str | None:
    if (encoding := _PACKED.get(t.format)) is None:
        return f"it has no {t.format}, only {', '.join(_PACKED)}. {_CURE}"
    if t.hadamard is not None:
        return "it has no rotations. Leave hadamard out, or use the layout mx_tensor"
    if t.ndim < 2 or (t.block_size, t.axis) != (encoding.block_size, t.ndim - 1):
        return f"it has {t.format} only in blocks of {encoding.block_size} along the input features. {_CURE}"
    if t.shape[-1] % (unit := GGML_QUANT_SIZES[encoding.type][0]):
        return f"its {t.shape[-1]} input features are not a multiple of {unit}. Leave it dense"
    # Above an e4m3's NaN come the negative ones, and GGML's has no sign.
    if t._scale.ge(t.format.scale_type.nan).any():
        return (
            "a block's scale is NaN or negative, which llama.cpp would misread. Repair the weight, and quantize again"
        )
    if (scale := t.tensor_scale) is not None and scale.numel() != t.shape[:-2].numel():
        return "it has one tensor scale for a matrix, but these rows differ. Quantize the whole weight at once"
    if t.format == Format.mxint8 and not torch.equal((steps := _int8_steps(t)).half().double(), steps):
        return f"it stores mxint8 as Q8_0, and one of the scales is outside the range of float16. {_CURE}"
    return None
