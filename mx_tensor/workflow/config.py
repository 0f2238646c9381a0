"""What quantize_ is asked to do."""

from dataclasses import dataclass

from ..backends.routing import check_backend
from ..numerics.formats import FormatLike, as_format, check_block_size
from ..numerics.rounding import Rounding, as_rounding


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
