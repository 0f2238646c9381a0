"""transformers' Trainer, with packed weights."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from ...checkpoint.files.shards import weight_files
from ...checkpoint.layouts import NATIVE
from ...checkpoint.reading import Checkpoint, declared_layout
from ...common.messages import listed
from ...tensor.core import MXTensor
from ...torch_internals import local_part
from ...training.mixins import class_from
from ...training.switching import is_training
from ...workflow.layers.holders import identity
from . import internals
from .names import model_names


class PackedWeightsCallback(TrainerCallback):
    def on_train_begin(self, *_: Any, model: nn.Module, **__: Any) -> None:
        if any(class_from(module, "peft") is not None or is_training(module) for module in model.modules()):
            return
        if packed := [p for p in model.parameters() if isinstance(local_part(p), MXTensor)]:
            trained = [name for name, p in model.named_parameters() if p.requires_grad]
            warnings.warn(
                f"this model's {len(packed)} packed weights are frozen, and it has no adapter, so Trainer changes "
                f"{'only ' + listed(trained) if trained else 'nothing'}. To adapt the packed layers, add LoRA with "
                "peft.get_peft_model; or for QAT, call dequantize_ and then quantize_ with an MXQATConfig",
                stacklevel=1,
            )


def _restored(trainer: Any, model: nn.Module, folder: Any) -> bool:
    """Loads a packed checkpoint from `save_pretrained`, whose files Trainer would take for a state dict.

    It does so in place, since the optimizer holds the parameters. False for any other checkpoint.
    """
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if is_sharded or not weight_files(Path(folder)) or declared_layout(Path(folder)) is not NATIVE:
        return False
    model = trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
    checkpoint = Checkpoint(folder)
    names = model_names(model, checkpoint.names)
    if any(found.is_reshaped for found in names.values()):
        # In the config's dtype, a head that trains in a wider one would be rounded.
        model_class: Any = type(model)
        state = model_class.from_pretrained(folder, dtype=torch.float32).state_dict()
    else:
        state = {found.name: checkpoint.read(name) for name, found in names.items()}
    targets = model.state_dict(keep_vars=True)
    loaded = {identity(targets[name]) for name in state.keys() & targets.keys()}
    needed = {name for name, p in targets.items() if isinstance(p, nn.Parameter) and identity(p) not in loaded}
    if missing := needed - internals.names_not_saved(model):
        raise ValueError(f"{folder} lacks {listed(missing)}; resume with the model that the run began with")
    model.load_state_dict(state, strict=False)
    return True


def _resume(original: Any, trainer: Any, resume_from_checkpoint: Any, model: Any = None, **options: Any) -> None:
    if not _restored(trainer, trainer.model if model is None else model, resume_from_checkpoint):
        original(trainer, resume_from_checkpoint, model, **options)


def _load_best(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if not _restored(trainer, trainer.model, trainer.state.best_model_checkpoint):
        original(trainer, *args, **kwargs)


def set_up(_: object) -> None:
    internals.DEFAULT_CALLBACKS.append(PackedWeightsCallback)
    internals.wrap_methods(resume=_resume, load_best=_load_best)
