"""The Hessian of a layer's squared error, which is all that GPTQ needs of its inputs."""

import torch

# A few tokens, such as a text's first, can be vastly larger than the others. They would leave the rest no say.
_MOST_TIMES_THE_MEDIAN = 2
# Where its gradient says that a token matters, it may count for more.
_MOST_WITH_SLOPES = 4


def median_size(sizes: torch.Tensor) -> torch.Tensor:
    return sizes.where(sizes > 0, torch.nan).nanmedian()


def shares_within(sizes: torch.Tensor, times_the_median: float) -> torch.Tensor:
    """What brings each size down to the limit."""
    limit = times_the_median * median_size(sizes)
    return torch.where(sizes > limit, limit / sizes, 1)


class Hessian:
    """Sums over tokens, where x is an input in the quantized model and e what it lacks of the unquantized model's."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.matrix = torch.zeros(width, width, dtype=torch.float32, device=device)
        """Of x x^T."""
        self.drift = torch.zeros_like(self.matrix)
        """Of x e^T."""
        self.tokens = 0

    def add(
        self,
        x: torch.Tensor,
        exact: torch.Tensor | None,
        gains: torch.Tensor | None = None,
        slopes: torch.Tensor | None = None,
    ) -> None:
        """`exact` may hold other tokens than `x` does, or none, if the two models routed them differently.

        `gains` are what the model multiplies each token's output by, and so its error. `slopes` say how much that
        error moves the model's output.
        """
        x = x.to(self.matrix)
        sizes = x.norm(dim=1, keepdim=True)
        if slopes is None:
            shares = shares_within(sizes, _MOST_TIMES_THE_MEDIAN)
        else:
            slopes = slopes.to(x)[:, None]
            shares = slopes * shares_within(slopes * sizes, _MOST_WITH_SLOPES)
        shares = shares if gains is None else shares * gains.to(x)[:, None]
        x = x * shares
        self.tokens += len(x)
        self.matrix.addmm_(x.t(), x)
        if exact is not None and exact.shape == x.shape:
            exact = exact.to(x) * shares
            error = exact - x
            is_same_token = error.norm(dim=1, keepdim=True) < exact.norm(dim=1, keepdim=True)
            self.drift.addmm_(x.t(), error.mul_(is_same_token))
