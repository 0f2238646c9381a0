"""What quantize_ is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..backends.routing import check_backend
from ..numerics.formats import FormatLike, as_format, check_block_size
from ..numerics.rounding import Rounding, as_rounding
from ..training.products import PRODUCTS, Cast, Recipe


@dataclass(frozen=True, kw_only=True)
class MXInferenceConfig:
    """Frozen MX weights, and optionally activations cast to MX on every call."""

    weight: FormatLike = "mxfp8"
    activation: FormatLike | None = None
    """None leaves activations in the model's dtype."""
    rounding: Rounding | str | None = None
    """For weights and activations alike. None gives each its format's best."""
    block_size: int = 32
    backend: str = "auto"
    """The name of a route in docs/routes.md forces it, or raises if it cannot serve."""

    def __post_init__(self) -> None:
        # Normalised, so that configs that mean the same are equal.
        object.__setattr__(self, "weight", as_format(self.weight).value)
        if self.activation is not None:
            object.__setattr__(self, "activation", as_format(self.activation).value)
        if self.rounding is not None:
            object.__setattr__(self, "rounding", as_rounding(self.rounding).value)
        check_block_size(self.block_size)
        check_backend(self.backend)


@dataclass(frozen=True, kw_only=True)
class MXTrainingConfig:
    """High-precision weights, with the three products of each linear layer in MX."""

    activation: FormatLike = "mxfp8"
    weight: FormatLike = "mxfp8"
    gradient: FormatLike = "mxfp8"
    rounding: Rounding | str | None = None
    """For all three, unless one has its own. None gives each its format's best."""
    activation_rounding: Rounding | str | None = None
    weight_rounding: Rounding | str | None = None
    gradient_rounding: Rounding | str | None = None
    high_precision: Sequence[str] = ()
    """Which of "output", "input_gradient" and "weight_gradient" are not in MX."""
    block_size: int = 32

    def __post_init__(self) -> None:
        for name in ("activation", "weight", "gradient"):
            object.__setattr__(self, name, as_format(getattr(self, name)).value)
        for name in ("rounding", "activation_rounding", "weight_rounding", "gradient_rounding"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, as_rounding(getattr(self, name)).value)
        kept = [self.high_precision] if isinstance(self.high_precision, str) else list(self.high_precision)
        if unknown := [name for name in kept if name not in PRODUCTS]:
            raise ValueError(f"unknown product {unknown[0]!r} in high_precision; use {', '.join(PRODUCTS)}")
        object.__setattr__(self, "high_precision", tuple(name for name in PRODUCTS if name in kept))
        check_block_size(self.block_size)

    @property
    def _recipe(self) -> Recipe:
        def cast(operand: str) -> Cast:
            fmt = as_format(getattr(self, operand))
            return Cast(fmt.value, getattr(self, f"{operand}_rounding") or self.rounding or fmt.best_rounding.value)

        return Recipe(cast("activation"), cast("weight"), cast("gradient"), tuple(self.high_precision), self.block_size)
