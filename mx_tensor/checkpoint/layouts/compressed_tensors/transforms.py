"""Rotations as compressed-tensors spells them: a transform of a layer's input, and its inverse in the weight."""

import re
from collections.abc import Mapping

import torch

from ....common.messages import listed, shown
from ....numerics import hadamard
from ....tensor.core import MXTensor
from ...files.shards import Shards
from ..layout import Decoded, Json, Packed, Tensors, quantization_of

_CURE = "serve it with vLLM, or quantize the original model"
_IN_THE_WEIGHTS = ("weight_input", "weight_output")
"""The locations of transforms that leave nothing to do at run time."""
_CLASS = re.compile(r"[A-Z]\w*")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|(word|position|token_type)_embeddings|wte|wpe|shared)")


def _group_name(size: int) -> str:
    return f"hadamard{size}"


def _matrix_name(layer: str, group: str) -> str:
    return f"{layer}.{group}_input.weight"


def stored_matrix(name: str, t: MXTensor) -> Tensors:
    layer, size = name.removesuffix(".weight"), t.hadamard
    return {} if size is None else {_matrix_name(layer, _group_name(size)): hadamard.matrix(size)}


def transform_config(targets: Mapping[int, list[str]]) -> Json:
    """From the layers that have each size of rotation."""
    groups = {
        _group_name(size): {
            "type": "hadamard",
            "apply": [
                {"targets": names, "location": location, "inverse": location != "input", "ignore": []}
                for location in ("input", "weight_input")
            ],
            "randomize": False,
            "requires_grad": False,
            "head_dim": size,
            "precision": "torch.float32",
        }
        for size, names in sorted(targets.items())
    }
    return {"config_groups": groups}


class Transforms:
    """Those of a checkpoint that act at run time. Raises for any that is not a rotation of ours."""

    def __init__(self, model_config: Json) -> None:
        self._model_config = model_config
        config = quantization_of(model_config).get("transform_config")
        try:
            self._uses = [
                _Use(name, group, use)
                for name, group in (config["config_groups"] if config else {}).items()
                for use in group["apply"]
                if use["location"] not in _IN_THE_WEIGHTS or group.get("requires_grad")
            ]
        except (KeyError, TypeError, AttributeError, re.error):
            raise ValueError("the transform_config in config.json is damaged; fetch the checkpoint again") from None

    def apply(self, shards: Shards, weights: dict[str, Packed | Decoded]) -> list[str]:
        """Marks the `weights` that are rotated. Gives the names of the stored matrices, which are then of no use."""
        matrices, layers = [], self._layers(shards, weights) if self._uses else {}
        targeted = {use: [n for n in layers if use.matches(n, layers[n] is not False)] for use in self._uses}
        for use, own in targeted.items():
            for layer in own:
                if layers[layer] is None and not use.matches(layer, False):
                    cause = "the files do not say if that is a Linear or an embedding, so name it in targets or ignore"
                    raise use.refusal(shown(layer), cause)
                packed = weights.get(f"{layer}.weight")
                if not isinstance(packed, Packed):
                    raise use.refusal(shown(layer), "it rotates only the inputs of packed layers")
                if packed.spec.hadamard is not None:
                    raise use.refusal(shown(layer), "that layer has another transform too")
                if packed.shape[-1] % use.size:
                    raise use.refusal(shown(layer), f"{packed.shape[-1]} inputs are not whole groups of {use.size}")
                if (matrix := _matrix_name(layer, use.group)) in shards.tensors:
                    if not torch.equal(shards.read(matrix).float(), hadamard.matrix(use.size)):
                        raise use.refusal(shown(layer), f"the stored matrix is not Sylvester's of size {use.size}")
                    matrices.append(matrix)
                weights[f"{layer}.weight"] = packed._replace(spec=packed.spec._replace(hadamard=use.size))
        if unused := {name for name in shards.tensors if self._is_matrix(name)} - set(matrices):
            raise ValueError(f"no transform in config.json targets the layer of {listed(unused)}; {_CURE}")
        # The weights would stay rotated and their inputs not, and the files need not have a matrix to show that.
        if idle := next((use for use, own in targeted.items() if not own), None):
            raise idle.refusal(listed(idle.targets), "the files have no such layer")
        return matrices

    def _is_matrix(self, name: str) -> bool:
        return any(name.endswith(_matrix_name("", use.group)) for use in self._uses)

    def _layers(self, shards: Shards, weights: Mapping[str, object]) -> dict[str, bool | None]:
        """Whether each is a Linear, or None if in doubt. The files give no classes, and lack a tied head."""
        names = {*weights, *(n for n, t in shards.tensors.items() if len(t.shape) == 2 and not self._is_matrix(n))}
        config = quantization_of(self._model_config)
        if self._model_config.get("tie_word_embeddings") or "lm_head" in (config.get("ignore") or ()):
            names.add("lm_head.weight")
        # Then what is quantized is a Linear whatever its name, as Gemma's embedding_projection is.
        are_linear = all(group.get("targets") == ["Linear"] for group in config["config_groups"].values())

        def is_linear(layer: str) -> bool | None:
            is_packed = f"{layer}.weight" in weights
            if is_packed and are_linear:
                return True
            if _EMBEDDING.fullmatch(layer):
                return False
            if "embed" not in layer.rpartition(".")[2]:
                return True
            if any(_matrix_name(layer, use.group) in shards.tensors for use in self._uses):
                return True
            return None if is_packed else False

        layers = (name.removesuffix(".weight") for name in sorted(names) if name.endswith(".weight"))
        return {layer: is_linear(layer) for layer in layers}


class _Use:
    """One entry of a group's `apply`."""

    def __init__(self, name: str, group: Json, use: Json) -> None:
        self.group, self.size, self._location = name, group.get("head_dim", 0), use["location"]
        given = use["targets"], use.get("ignore") or []
        self.targets, ignored = ([each] if isinstance(each, str) else list(each) for each in given)
        self._chosen, self._ignored = _Names(self.targets), _Names(ignored)
        if reason := self._why_foreign(group):
            raise self.refusal(listed(self.targets), reason)

    def _why_foreign(self, group: Json) -> str | None:
        """Sylvester's matrix is its own inverse, so `inverse` makes no difference."""
        if self._location != "input" or any(_CLASS.fullmatch(each) and each != "Linear" for each in self.targets):
            return "it transforms only the inputs of linear layers"
        if group["type"] != "hadamard" or group.get("randomize") or group.get("requires_grad"):
            return "it has only the type hadamard, neither randomized nor trained"
        if type(self.size) is not int or self.size not in hadamard.SIZES:
            return f"it needs a head_dim of 16, 32, 64 or 128, not {group.get('head_dim')}"
        return None

    def matches(self, layer: str, is_linear: bool) -> bool:
        return self._chosen.matches(layer, is_linear) and not self._ignored.matches(layer, is_linear)

    def refusal(self, layers: str, reason: str) -> ValueError:
        return ValueError(
            f"the transform_config of this checkpoint applies {self.group} to the {self._location} of {layers} at run "
            f"time, which mx_tensor cannot: {reason}; {_CURE}"
        )


class _Names:
    """Layers' names, regular expressions, and the class Linear."""

    def __init__(self, targets: list[str]) -> None:
        self._plain = set(targets)
        self._patterns = [re.compile(target[3:]) for target in targets if target.startswith("re:")]

    def matches(self, layer: str, is_linear: bool) -> bool:
        is_by_class = is_linear and "Linear" in self._plain
        return is_by_class or layer in self._plain or any(pattern.match(layer) for pattern in self._patterns)
