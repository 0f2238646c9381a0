"""What optimize_for_generation_ did. It is here so that naming it does not need transformers."""

from dataclasses import dataclass


@dataclass(repr=False, kw_only=True)
class GenerationReport:
    """What `optimize_for_generation_` did, and what it did not. All is in words for people, which may change."""

    done: tuple[str, ...] = ()
    """Empty if `generate` runs the ordinary way for the model as it was then."""
    not_done: tuple[str, ...] = ()
    """Each with its reason."""
    last_call: str | None = None
    """How the model's latest `generate` ran, and why. Each call updates it."""

    def __repr__(self) -> str:
        lines = [f"Done: {line}." for line in self.done] + [f"Not done: {line}." for line in self.not_done]
        return "\n".join(lines + ([f"The last call {self.last_call}."] if self.last_call else []))
