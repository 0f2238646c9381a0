"""What quantize_ is asked to do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ..backends.routing import check_backend
from ..numerics.formats import FormatLike, as_format, block_size_for, check_block_size, rounding_for
from ..numerics.hadamard import check_size
from ..numerics.rounding import Rounding, as_rounding
from ..training.qat import QATRecipe
from ..training.recipe import MATMULS, OPERANDS, Cast, Recipe


class _LeftOut(int):
    """A block size that follows from the format, so that `dataclasses.replace` does not carry it over to another."""

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


@dataclass(frozen=True, kw_only=True)
class _InferenceFields:
    weight: FormatLike = "mxfp8"
    activation: FormatLike | None = None
    rounding: Rounding | str | None = None
    block_size: int = _LeftOut(32)
    backend: str = "auto"
    # Older pickles lack these, and so read the defaults from the class.
    activation_rounding: Rounding | str | None = None
    hadamard: int | None = None

    def __post_init__(self) -> None:
        # Normalised, so that configs that mean the same are equal.
        object.__setattr__(self, "weight", as_format(self.weight).value)
        if self.activation is not None:
            object.__setattr__(self, "activation", as_format(self.activation).value)
        if self.activation_rounding is not None:
            object.__setattr__(self, "activation_rounding", as_rounding(self.activation_rounding).value)
            if self.activation is None:
                raise ValueError("activation_rounding has no effect without activation; give a format, or leave it out")
            if as_format(self.activation).has_tensor_scale:
                raise ValueError(
                    f"{self.activation} activations have no choice of scale; leave activation_rounding out"
                )
        if self.rounding is not None:
            governed = (self.weight, None if self.activation_rounding else self.activation)
            formats = [as_format(fmt) for fmt in governed if fmt is not None]
            object.__setattr__(self, "rounding", rounding_for(formats, self.rounding).value)
        is_given = not isinstance(self.block_size, _LeftOut | None)
        size = block_size_for(as_format(self.weight), self.block_size if is_given else None)
        object.__setattr__(self, "block_size", size if is_given else _LeftOut(size))
        check_backend(self.backend)
        check_size(self.hadamard)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A release without rotations would take the field for a stray attribute. It lacks this function, so it refuses.
        return super().__reduce_ex__(protocol) if self.hadamard is None else (_with_hadamard, (type(self),), vars(self))

    def _cast_to(self, fmt: FormatLike, own_rounding: Rounding | str | None = None) -> Cast:
        fmt, given = as_format(fmt), own_rounding or self.rounding
        rounding = fmt.best_rounding if given is None or fmt.has_tensor_scale else as_rounding(given)
        return Cast(fmt.value, rounding.value)

    @property
    def _recipe(self) -> QATRecipe:
        activation = None if self.activation is None else self._cast_to(self.activation, self.activation_rounding)
        return QATRecipe(self._cast_to(self.weight), activation, int(self.block_size), self.backend, self.hadamard)


def _with_hadamard(cls: type[_InferenceFields]) -> _InferenceFields:
    """Pickled configs name this function, so it cannot move."""
    return object.__new__(cls)


@dataclass(frozen=True, kw_only=True)
class MXInferenceConfig(_InferenceFields):
    """Frozen MX weights, and optionally activations cast to MX on every call.

    - `weight`: the format of the weights, "mxfp8" by default.
    - `activation`: the format of each layer's input. None, the default, leaves it in the model's dtype.
    - `rounding`: how the scales of both are chosen. None, the default, gives each its format's best. nvfp4 has no
      choice.
    - `activation_rounding`: takes the place of `rounding` for activations.
    - `block_size`: how many values share a scale: 16, 32 (the default), 64 or 128. nvfp4 always has 16, and
      activations in another format beside it have 32.
    - `backend`: "auto", or the name of a route, which forces it and raises if it cannot serve.
    - `hadamard`: 16, 32, 64 or 128 rotates each group of that many inputs before their cast, and the weight to match.
      That spreads outliers: use it with 4-bit activations and calibration. None, the default, does not rotate.
    """

    @property
    def quant_method(self) -> NoReturn:
        # transformers and diffusers read this first of a quantization_config.
        raise AttributeError("this quantization_config must be wrapped, as mx_tensor.MXQuantizationConfig(config)")


@dataclass(frozen=True, kw_only=True)
class MXQATConfig(_InferenceFields):
    """Quantization-aware training: dense weights, with the outputs of an `MXInferenceConfig` with the same fields."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hadamard is not None and as_format(self.weight).has_tensor_scale:
            raise ValueError(f"QAT cannot rotate {self.weight} weights; use mxfp4, or leave hadamard out")


@dataclass(frozen=True, kw_only=True)
class MXTrainingConfig:
    """High-precision weights, with the three matmuls of each linear layer in MX.

    `activation`, `weight` and `gradient` are the formats of a layer's input, its weight and its output's gradient.
    `activation_rounding`, `weight_rounding` and `gradient_rounding` override `rounding`.
    `block_size` values share a scale.
    """

    activation: FormatLike = "mxfp8"
    weight: FormatLike = "mxfp8"
    gradient: FormatLike = "mxfp8"
    rounding: Rounding | str | None = None
    """How scales are chosen. None gives each operand its format's best, or "rceil" if it is stochastic."""
    activation_rounding: Rounding | str | None = None
    weight_rounding: Rounding | str | None = None
    gradient_rounding: Rounding | str | None = None
    stochastic: bool | Sequence[str] = False
    """Which of "activation", "weight" and "gradient" have their elements rounded at random. True is all three."""
    high_precision: Sequence[str] = ()
    """Which of the matmuls "output", "input_gradient" and "weight_gradient" are not in MX."""
    block_size: int = 32

    def __post_init__(self) -> None:
        for name in OPERANDS:
            if (fmt := as_format(getattr(self, name))).has_tensor_scale:
                raise ValueError(
                    f"MXTrainingConfig takes formats with power-of-two scales, not {name}={fmt.value!r}; use mxfp8 or "
                    f"mxfp4, or MXQATConfig to train a model that will run in {fmt}"
                )
            object.__setattr__(self, name, fmt.value)
        for name in ("rounding", "activation_rounding", "weight_rounding", "gradient_rounding"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, as_rounding(getattr(self, name)).value)
        object.__setattr__(self, "stochastic", _names_among(OPERANDS, self.stochastic, "operand", "stochastic"))
        kept = _names_among(MATMULS, self.high_precision, "matmul", "high_precision")
        object.__setattr__(self, "high_precision", kept)
        check_block_size(self.block_size)

    @property
    def _recipe(self) -> Recipe:
        def cast(operand: str) -> Cast:
            fmt = as_format(getattr(self, operand))
            stochastic = not isinstance(self.stochastic, bool) and operand in self.stochastic
            # A scale that clips a block's largest values would bias them.
            default = Rounding.RCEIL if stochastic else fmt.best_rounding
            return Cast(fmt.value, getattr(self, f"{operand}_rounding") or self.rounding or default.value, stochastic)

        return Recipe(cast("activation"), cast("weight"), cast("gradient"), tuple(self.high_precision), self.block_size)


Config = MXInferenceConfig | MXQATConfig | MXTrainingConfig


def _names_among(known: tuple[str, ...], given: bool | Sequence[str], kind: str, field: str) -> tuple[str, ...]:
    if isinstance(given, bool):
        return known if given else ()
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"unknown {kind} {unknown[0]!r} in {field}; use {', '.join(known)}")
    return tuple(name for name in known if name in names)
