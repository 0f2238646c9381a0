"""Our entry in diffusers' registry of quantizers.

A packed checkpoint needs little of it: diffusers' `load_state_dict` gives MXTensors already.
"""

from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from diffusers.quantizers.base import DiffusersQuantizer
from torch import nn

from ...checkpoint.files.shards import Shards
from ...checkpoint.layouts import native
from ...numerics.formats import DENSE_DTYPES
from ...workflow.originals import after_weights_change
from ...workflow.quantize import quantize_
from ..methods import any_packed
from ..on_load import Plan, element_bytes, refuse_disk, refuse_to_quantize_again


class MXQuantizer(DiffusersQuantizer):
    """Plans a device map for the packed sizes, and quantizes on load."""

    use_keep_in_fp32_modules = True
    is_serializable = is_trainable = is_compileable = True
    supports_parallel_loading = False  # Weights that share a tensor scale write to each other.

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._forget_the_load()

    def _forget_the_load(self) -> None:
        self._plan, self._element_bytes = Plan(), dict[str, float]()
        self._shards: Shards | None = None

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, Mapping):
            refuse_disk(device_map.values())

    def update_torch_dtype(self, torch_dtype: Any) -> Any:
        if self.quantization_config.patterns and torch_dtype not in (None, *DENSE_DTYPES):
            raise ValueError(f"a model in {torch_dtype} cannot be quantized; give dtype=torch.bfloat16")
        return torch_dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        files = [Path(file).absolute() for file in checkpoint_files]
        if all(file.suffix == ".safetensors" for file in files):
            self._shards = Shards(files[0].parent, files)
            packed = native.read(self._shards, {})[0]
            self._element_bytes = {name: element_bytes(p.spec.format, p.spec.block_size) for name, p in packed.items()}
        return loaded_keys

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """diffusers maps a file into memory, where every page that is touched stays until the model is freed.

        So a weight that is to be packed is read from the file when its turn comes, and has no data until then.
        """
        if self.quantization_config.patterns and any_packed(state_dict.values()):
            refuse_to_quantize_again("this checkpoint")
        unread = self._plan.weights.keys() & (self._shards.tensors if self._shards else ())
        return {name: t.to("meta") if name in unread else t for name, t in state_dict.items()}

    # diffusers' own would mark the model as quantized. It would then refuse to change the dtype, which works.
    def preprocess_model(self, model: nn.Module, **_: Any) -> None:
        self._process_model_before_weight_loading(model)

    def _process_model_before_weight_loading(self, model: nn.Module, **_: Any) -> None:
        if patterns := self.quantization_config.patterns:
            self._plan = Plan.of(model, patterns)
            self._element_bytes = self._plan.element_bytes()

    def _process_model_after_weight_loading(self, model: nn.Module, **_: Any) -> None:
        self._forget_the_load()
        if patterns := self.quantization_config.patterns:
            # For its warnings, and for a single file that diffusers has copied into a dense model.
            quantize_(model, patterns)
        after_weights_change(model)

    def check_if_quantized_param(self, model: nn.Module, value: Any, name: str, *_: Any, **__: Any) -> bool:
        """With a quantizer, diffusers does not cast e4m3 to the model's dtype, so such tensors come to us too."""
        is_ours = name in self._plan.weights or value.dtype == torch.float8_e4m3fn
        # Told of one of another shape, diffusers would take it for packed, and raise no error.
        return is_ours and value.shape == attrgetter(name)(model).shape

    def create_quantized_param(
        self, model: nn.Module, value: torch.Tensor, name: str, device: Any, *_: Any, dtype: Any = None, **__: Any
    ) -> None:
        stored = self._shards.read(name) if value.is_meta and self._shards else value
        dense = stored.to(device, dtype if value.dtype == torch.float8_e4m3fn else value.dtype)
        weight = self._plan.packed(name, dense) if name in self._plan.weights else dense
        if weight is dense and isinstance(attrgetter(name)(model), nn.Parameter):
            weight = nn.Parameter(dense)
        owner, _dot, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, weight)

    def get_special_dtypes_update(self, model: nn.Module, torch_dtype: Any) -> dict[str, Any]:
        from accelerate.utils import CustomDtype  # diffusers plans no device map without it.

        sizes = {0.5: CustomDtype.INT4, 1.0: torch.uint8}
        return {name: sizes[_planned_bytes(size)] for name, size in self._element_bytes.items()}

    def adjust_max_memory(self, max_memory: dict[Any, int]) -> dict[Any, int]:
        """Leaves room for the scales."""
        share = min([1.0, *(_planned_bytes(size) / size for size in self._element_bytes.values())])
        return {device: int(room * share) for device, room in max_memory.items()}


def _planned_bytes(element_bytes: float) -> float:
    """accelerate takes sizes only as dtypes."""
    return 0.5 if element_bytes < 0.75 else 1.0
