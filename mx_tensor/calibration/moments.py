"""What calibration keeps of a layer's inputs."""

import torch


class Moments:
    """Sums over tokens, where x is an input in the quantized model and e what it lacks of the unquantized model's."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.hessian = torch.zeros(width, width, dtype=torch.float32, device=device)
        """Of x x^T."""
        self.drift = torch.zeros_like(self.hessian)
        """Of x e^T."""

    def add(self, x: torch.Tensor, exact: torch.Tensor | None) -> None:
        """`exact` may hold other tokens than `x` does, or none, if the two models routed them differently."""
        x = x.to(self.hessian)
        self.hessian.addmm_(x.t(), x)
        if exact is not None and exact.shape == x.shape:
            exact = exact.to(x)
            error = exact - x
            is_same_token = error.norm(dim=1, keepdim=True) < exact.norm(dim=1, keepdim=True)
            self.drift.addmm_(x.t(), error.mul_(is_same_token))
