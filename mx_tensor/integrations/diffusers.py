"""diffusers' models, which would count packed weights at their dense size."""

from types import ModuleType

from .methods import get_memory_footprint, wrapped


def set_up(models: ModuleType) -> None:
    models.ModelMixin.get_memory_footprint = wrapped(models.ModelMixin.get_memory_footprint, get_memory_footprint)
