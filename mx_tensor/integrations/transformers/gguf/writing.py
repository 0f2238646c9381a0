"""The file: all is checked first, and then written a tensor at a time."""

import math
import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy
import torch

from ....checkpoint.files.paths import destination
from ....checkpoint.files.staging import staged_file
from ....common.messages import listed
from ....common.progress import progress
from ....tensor.core import MXTensor
from .blocks import Encoding, encodings_of
from .families import Family, add_hyperparameters, rope_divisors
from .names import Entry, Read, entries_of, tensor_scale_name
from .vocabulary import add_vocabulary, load_tokenizer


class Source(NamedTuple):
    """A model, in memory or on the disk."""

    family: Family
    plain: Any
    """One of the same config, on the meta device."""
    names: list[str]
    """Of its tensors, as the model has them, but for experts that are stored one by one. A tied head is not listed."""
    read: Read
    title: str
    stops: list[int]
    """The tokens that end a generation."""


def check_destination(path: str | os.PathLike[str]) -> None:
    """The suffix also keeps a slip from replacing one of the source's files."""
    if Path(path).suffix.lower() != ".gguf" or destination(path).is_dir():
        raise ValueError(f"the gguf layout is one file; give a name that ends in .gguf and is no folder's, not {path}")


def write(source: Source, path: str | os.PathLike[str], tokenizer: Any) -> int:
    """Gives the size of the file."""
    config, writer = source.plain.config, gguf.GGUFWriter(None, source.family.architecture)
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_name(source.title)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_hyperparameters(writer, source.family, config)
    add_vocabulary(writer, *load_tokenizer(tokenizer), config, source.stops)

    # The header comes first and lists every type, so each tensor is read twice in place of being held.
    entries = list(entries_of(source.names, source.plain.state_dict(), source.family, config))
    encodings, extras = _describe(writer, entries, source)
    if (divisors := rope_divisors(config)) is not None:
        extras["rope_freqs.weight"] = divisors.numpy()
    for name, extra in extras.items():
        writer.add_tensor_info(name, extra.shape, extra.dtype, extra.nbytes)

    with staged_file(path) as staged:
        try:
            writer.write_header_to_file(staged)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for entry in progress(entries, "writing", "tensor"):
                writer.write_tensor_data(_bytes_of(entry, encodings[entry.name], source.read))
            for extra in extras.values():
                writer.write_tensor_data(extra)
        finally:
            writer.close()
        with staged.open("rb+") as file:
            os.fsync(file.fileno())
        return staged.stat().st_size


def _describe(
    writer: gguf.GGUFWriter, entries: list[Entry], source: Source
) -> tuple[dict[str, Encoding], dict[str, numpy.ndarray]]:
    """Checks each entry, and adds it to the header. Gives their encodings, and NVFP4's tensor scales."""
    encodings, tensor_scales, with_activations = {}, {}, set()
    values: Counter[Encoding] = Counter()
    for entry in progress(entries, "checking", "tensor"):
        options, scales = [], []
        for piece in entry.pieces:
            t = piece.read(source.read)
            # llama.cpp multiplies by norms and adds biases only in float32. A router's choices are worth as much.
            options.append(encodings_of(piece.name, t, needs_float32=t.ndim == 1 or "ffn_gate_inp" in entry.name))
            if isinstance(t, MXTensor) and t._spec.activation:
                with_activations.add(piece.name)
            if isinstance(t, MXTensor) and (scale := t.tensor_scale) is not None:
                scales.append(scale.flatten().cpu())
        encoding = next((first for first in options[0] if all(first in others for others in options)), None)
        if encoding is None:
            raise ValueError(
                f"the gguf layout has one type for a layer's experts, but {listed(p.name for p in entry.pieces)} "
                "differ; quantize them alike, or use the layout mx_tensor"
            )
        if scales:
            tensor_scales[tensor_scale_name(entry, source.family, source.plain.config)] = torch.cat(scales).numpy()
        shape = (len(entry.pieces),) * entry.is_stacked + tuple(t.shape)
        in_bytes = gguf.quant_shape_to_byte_shape(shape, encoding.type)
        writer.add_tensor_info(entry.name, in_bytes, numpy.dtype("uint8"), math.prod(in_bytes), encoding.type)
        encodings[entry.name] = encoding
        values[encoding] += math.prod(shape)
    writer.add_file_type(max(values, key=lambda each: (each.block_size is not None, values[each])).file_type)
    if with_activations:
        warnings.warn(
            f"GGUF has no format for activations, so llama.cpp will not round those of {listed(with_activations)} as "
            "this model does; only the weights are written",
            stacklevel=2,
        )
    return encodings, tensor_scales


def _bytes_of(entry: Entry, encoding: Encoding, read: Read) -> numpy.ndarray:
    rows = []
    for piece in entry.pieces:
        t = piece.read(read).cpu()
        rows.append(encoding.rows(t).view(len(t), -1))
    joined = torch.cat(rows) if entry.is_stacked else rows[0]
    if entry.rotary_heads:
        joined = joined.unflatten(0, (entry.rotary_heads, 2, -1)).transpose(1, 2)
    return joined.contiguous().numpy()
