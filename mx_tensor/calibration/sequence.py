"""Calibrates a model's weights in the order in which it uses them, each on the outputs of those already rounded."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..backends.common import casts
from ..common.messages import shown
from ..common.progress import progress
from ..numerics.parts import Parts
from ..numerics.settings import resolve
from ..tensor.core import MXTensor
from ..torch_internals import without_autocast
from .batches import Batch
from .blocks import Recording, blocks_of
from .gptq import gptq
from .hessian import Hessian
from .hooks import Target, hooked
from .overrides import copies_on, moved, overriding, visiting
from .trees import device_of

# Each pass runs a block again. One with more inputs than this has several of them studied in a pass.
_MOST_PASSES = 8

Group = list[Target]
"""Weights with the same inputs, as attention's three projections have."""


class _Run(NamedTuple):
    """One batch through a block or the whole model."""

    batch: Batch
    call: Callable[[bool], Any]
    """Takes whether to use what is already quantized."""
    uses: Counter[Target]


class _SeenEnough(BaseException):
    """Ends a run early. A model's own `except Exception` must not catch it."""


class Calibration:
    def __init__(self, model: nn.Module, targets: list[Target], device: torch.device | None) -> None:
        self.model, self.waiting, self.device = model, set(targets), device
        self._by_tensor = {id(t): target for target in targets for t in target.tensors}
        self.blocks = list(dict.fromkeys(blocks_of(model)))
        self.packed: dict[Target, MXTensor] = {}
        """For the targets that a batch reaches with something but zeros."""
        self.undersampled: list[Target] = []
        """Those of them that met fewer tokens than they have inputs."""

    def run(self, batches: list[Batch]) -> None:
        """The model must be `evaluating`."""
        self._by_blocks(batches)
        if self.waiting:
            runs = [_Run(batch, functools.partial(self._run_model, batch), Counter()) for batch in batches]
            for groups in progress(self._trace(self.model, runs)[0], "calibrating", "pass"):
                self._pass(runs, groups)

    def _by_blocks(self, batches: list[Batch]) -> None:
        """Stops at the first block that cannot run alone."""
        if not self.blocks or any(batch.has_state for batch in batches):
            return
        recordings = [Recording(batch) for batch in batches]
        for recording in progress(recordings, "recording", "batch"):
            with visiting(self.blocks, self.device), recording.listening(self.blocks):
                recording.batch.run(self.model)
            if recording.repeats:
                return
        order = list(dict.fromkeys(block for recording in recordings for block in recording.calls))
        for block in progress(order, "calibrating", "block"):
            if not self.waiting or not self._block(block, [r for r in recordings if block in r.calls]):
                return

    def _run_model(self, batch: Batch, quantized: bool) -> None:
        """For the weights that no block has served."""
        stand_ins = self._stand_ins(self.model, None) if quantized else {}
        with overriding(self.model, stand_ins), visiting(self.blocks, self.device):
            batch.run(self.model)

    def _block(self, block: nn.Module, recordings: list[Recording]) -> bool:
        if not all(recording.is_ready_for(block) for recording in recordings):
            return False
        copies = copies_on(block, self.device)

        def call(recording: Recording, quantized: bool) -> Any:
            arguments = recording.arguments(block, quantized)
            # Copied, since a block may write to its input.
            args, kwargs = moved(arguments, self.device, copy=True)
            with (
                overriding(block, copies | self._stand_ins(block, self.device) if quantized else copies),
                recording.batch.as_called(),
            ):
                output = block(*args, **kwargs)
            return output if self.device is None else moved(output, device_of(arguments))

        runs = [_Run(recording.batch, functools.partial(call, recording), Counter()) for recording in recordings]
        try:
            passes, outputs = self._trace(block, runs)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # It ran within the model, so it needs something that the model does around it.
            return False
        if not all(recording.agrees(block, output) for recording, output in zip(recordings, outputs, strict=True)):
            return False
        for groups in passes:
            self._pass(runs, groups)
        for recording, run, output in zip(recordings, runs, outputs, strict=True):
            recording.advance(block, output, run.call(True))
        return True

    def _held_by(self, module: nn.Module) -> list[Target]:
        held = (self._by_tensor.get(id(t)) for t in (*module.parameters(), *module.buffers()))
        return list(dict.fromkeys(filter(None, held)))

    def _stand_ins(self, module: nn.Module, device: torch.device | None) -> dict[int, torch.Tensor]:
        stand_ins: dict[int, torch.Tensor] = {}
        for target in self._held_by(module):
            if (packed := self.packed.get(target)) is not None:
                # A forced backend was checked against the model's device, which this may not be.
                routed = packed._with_spec(packed._spec._replace(backend="auto"))
                stand_ins |= dict.fromkeys(map(id, target.tensors), routed.to(device or packed.device))
        return stand_ins

    def _trace(self, module: nn.Module, runs: list[_Run]) -> tuple[list[list[Group]], list[Any]]:
        """Runs unquantized, and counts each weight's uses. Gives the groups of each pass, and the outputs."""
        inputs: dict[Target, list[int]] = defaultdict(list)
        latest: list[Any] = [None, 0]

        def listen(target: Target, x: torch.Tensor) -> None:
            if latest[0] is not x:
                latest[:] = x, latest[1] + 1
            inputs[target].append(latest[1])
            run.uses[target] += 1

        outputs = []
        with hooked([target for target in self._held_by(module) if target in self.waiting], listen):
            for run in runs:
                outputs.append(run.call(False))
        groups: dict[Any, Group] = defaultdict(list)
        for target, seen in inputs.items():
            groups[tuple(seen), target.empty_cast()._spec._replace(axis=0)].append(target)
        ordered, size = list(groups.values()), -(-len(groups) // _MOST_PASSES) or 1
        return [ordered[start : start + size] for start in range(0, len(ordered), size)], outputs

    def _pass(self, runs: list[_Run], groups: list[Group]) -> None:
        hessians = {t: Hessian(t.tensors[0].shape[t.axis], self.device or t.tensors[0].device) for t, *_ in groups}
        for run in runs:
            exact, quantized = (_inputs(run, list(hessians), kind) for kind in (False, True))
            with without_autocast():
                for target, rows in quantized.items():
                    hessians[target].add(_as_multiplied(rows, target), exact.get(target))
        with without_autocast():
            for group in groups:
                hessian = hessians.pop(group[0])
                self.packed |= (packed := _round(group, hessian))
                self.undersampled += packed if hessian.tokens < len(hessian.matrix) else []
                self.waiting.difference_update(group)


def _inputs(run: _Run, targets: list[Target], quantized: bool) -> dict[Target, torch.Tensor]:
    rows: dict[Target, list[torch.Tensor]] = defaultdict(list)
    unseen = {target for target in targets if run.uses[target]}

    def listen(target: Target, x: torch.Tensor) -> None:
        rows[target].append(run.batch.real_rows(x, target.name).clone())
        if len(rows[target]) >= run.uses[target]:
            unseen.discard(target)
        if not unseen:
            raise _SeenEnough

    if unseen:
        with contextlib.suppress(_SeenEnough), hooked(targets, listen):
            run.call(quantized)
    return {target: torch.cat(parts) for target, parts in rows.items()}


def _as_multiplied(rows: torch.Tensor, target: Target) -> torch.Tensor:
    settings = resolve(*target.empty_cast()._spec.named_settings)
    if (fmt := settings.activation) is None:
        return rows
    rows, tensor_scale = rows.detach(), casts.row_scales(rows, fmt) if fmt.has_tensor_scale else None
    blocks = casts.quantize(rows, fmt, settings.rounding, settings.activation_block_size, None, tensor_scale)
    return casts.dequantize(Parts(*blocks, tensor_scale), fmt, rows.shape[1], rows.dtype)


def _round(group: Group, hessian: Hessian) -> dict[Target, MXTensor]:
    if not (hessian.matrix.isfinite().all() and hessian.drift.isfinite().all()):
        raise ValueError(
            f"the inputs of layer {shown(group[0].name)} hold NaN or Inf, or are too large to square; "
            "check the batches, and that the model runs on them in its dtype"
        )
    if not hessian.matrix.diagonal().mean() > 0:
        return {}
    weights = [target.matrix(target.tensors[0], hessian.matrix.device) for target in group]
    like, tensor_scale = group[0].empty_cast(), None
    if like.format.has_tensor_scale:
        # That of plain rounding, which some layers share.
        tensor_scale = torch.cat([t.matrix(t.cast(t.tensors[0])._parts[2], hessian.matrix.device) for t in group])
    parts = gptq(torch.cat(weights), hessian, like.format, like.block_size, tensor_scale)
    packed = {}
    for target, *own in zip(group, *(part.split(list(map(len, weights))) for part in parts), strict=True):
        like, home = target.empty_cast(), target.tensors[0].device
        placed = [part.to(home, copy=True).movedim(1, target.axis) for part in own]
        packed[target] = MXTensor(placed, like._spec, like.dtype, like.shape)
    return packed
