"""Checkpoints in other tools' layouts, each beside a dense twin that transformers alone reads."""

import json
import re
import warnings

import numpy as np
import oracle
import safetensors.torch
import torch
from tiny_models import edit_config

import mx_tensor

_PROJECTION = re.compile(r".*(_proj|\.w[123])\.weight|.*experts\.\w+_proj")
E4M3 = torch.float8_e4m3fn


def mx_parts(weight, fmt):
    """Elements, scales, and the values that they stand for. Neighbouring blocks get different scales."""
    sizes = 2.0 ** torch.randint(-2, 2, (*weight.shape[:-1], weight.shape[-1] // 32)).repeat_interleave(32, -1)
    data, scale = oracle.quantize(weight * sizes, fmt)
    stored_as = {"mxfp8_e4m3": E4M3, "mxfp8_e5m2": torch.float8_e5m2}.get(fmt, torch.uint8)
    return data.view(stored_as), scale, oracle.dequantize(data, scale, fmt)


def nvfp4_parts(shape):
    """Random elements, scales and a tensor scale, and their values: e * (s * t), with s * t rounded to float32."""
    data = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    scale, t = torch.randint(0x7F, (*shape[:-1], shape[-1] // 16), dtype=torch.uint8), (1 + torch.rand(())) / 9999
    elements = oracle.code_values("mxfp4")[np.stack([data.numpy() & 15, data.numpy() >> 4], -1).reshape(shape)]
    units = (oracle.code_values("mxfp8_e4m3")[scale.numpy()] * t.item()).astype(np.float32).repeat(16, -1)
    return data, scale.view(E4M3), t, torch.from_numpy(elements * units)


def write(model, folder, quantize, config, is_weight=_PROJECTION.fullmatch):
    """`quantize(name, weight)` gives the tensors to store, and the weight's values."""
    model.save_pretrained(folder)
    tensors, values = safetensors.torch.load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if is_weight(name)]:
        stored, values[name] = quantize(name, tensors.pop(name))
        tensors |= {name: t.contiguous() for name, t in stored.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=config)
    return values


def edit_tensors(folder, changes):
    """None removes one."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors") | changes
    tensors = {name: t for name, t in tensors.items() if t is not None}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def opened(folder, **options):
    """The model, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = mx_tensor.from_pretrained(folder, **options)
    return model, [str(warning.message) for warning in caught if warning.category is UserWarning]


def dense_twin(model, folder, values):
    """In float32, from the tensors of the checkpoint in `folder` that are no scales, and `values` for its weights."""
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    tensors = {name: t for name, t in stored.items() if not re.search(r"(\.|t_|[kv]_)scale(_2|_inv)?$", name)}
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    state = tensors | {name: t.float() for name, t in values.items()}
    config = type(model.config).from_dict(type(model.config)._decode_special_floats(config))
    return type(model).from_pretrained(None, config=config, state_dict=state, dtype=torch.float32)


def assert_exact(folder, values):
    """Gives the packed parameters, and the warnings."""
    model, messages = opened(folder, dtype=torch.float32)
    twin, packed = dense_twin(model, folder, values), {}
    for name, want in twin.named_parameters():
        got = model.get_parameter(name)
        if isinstance(got, mx_tensor.MXTensor):
            packed[name], got = got, got.dequantize()
        assert torch.equal(got, want), name
    tokens = torch.arange(14).view(2, 7) * 5
    with torch.no_grad():
        got, want = (each(tokens, use_cache=False).logits for each in (model, twin))
    # Rounding activations to four bits moves a small random model a long way.
    is_rounded = any("activation" in repr(p) for p in packed.values())
    assert (got - want).norm() <= (0.9 if is_rounded else 1e-3) * want.norm()
    return packed, messages


def error_of(folder):
    try:
        opened(folder)
    except ValueError as error:
        return str(error).replace(str(folder), "FOLDER")
    raise AssertionError("it opened")
