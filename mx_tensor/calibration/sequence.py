"""Calibrates a model's weights in the order in which it uses them, each on the outputs of those already rounded."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..common.progress import progress
from ..tensor.core import MXTensor
from ..torch_internals import without_autocast
from .batches import Batch
from .blocks import Recording, blocks_of
from .experts import RoutedTokens
from .gradients import Gradients
from .hessian import Hessian
from .hooks import Routed, Target, hooked
from .overrides import copies_on, moved, overriding, visiting
from .rounding import Group, as_multiplied, rotated, round_group
from .trees import device_of

# Each pass runs a block again. One with more inputs than this has several of them studied in a pass.
_MOST_PASSES = 8


class _Run(NamedTuple):
    """One batch through a block or the whole model."""

    batch: Batch
    call: Callable[[bool], Any]
    """Takes whether to use what is already quantized."""
    uses: Counter[Target]


class _SeenEnough(BaseException):
    """Ends a run early. A model's own `except Exception` must not catch it."""


class Calibration:
    def __init__(
        self, model: nn.Module, targets: list[Target], device: torch.device | None, gradients: Gradients | None = None
    ) -> None:
        self.model, self.waiting, self.device, self.gradients = model, set(targets), device, gradients
        self._by_tensor = {id(t): target for target in targets for t in target.tensors}
        self.blocks = list(dict.fromkeys(blocks_of(model)))
        self.packed: dict[Target, MXTensor] = {}
        """For the targets that a batch reaches with something but zeros."""
        self.undersampled: list[Target] = []
        """Those of them that met fewer tokens than they have inputs, or most of whose experts did."""
        self.undersampled_experts: dict[Target, int] = {}
        """For each stack among them, how many of its experts did."""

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
        waiting = [target for target in self._held_by(module) if target in self.waiting]
        with hooked(waiting, listen, lambda target, routed: listen(target, routed.x)):
            for run in runs:
                outputs.append(run.call(False))
        groups: dict[Any, Group] = defaultdict(list)
        for target, seen in inputs.items():
            # A module's stacks are studied together, whatever their formats.
            modules = frozenset(user.module for user in target.users)
            kind = modules if target.is_stack else target.empty_cast()._spec._replace(axis=0)
            groups[tuple(seen), kind].append(target)
        ordered, size = list(groups.values()), -(-len(groups) // _MOST_PASSES) or 1
        return [ordered[start : start + size] for start in range(0, len(ordered), size)], outputs

    def _pass(self, runs: list[_Run], groups: list[Group]) -> None:
        by_first = {group[0]: group for group in groups}
        firsts = list(by_first)
        matrices = (target for target in firsts if not target.is_stack)
        hessians = {t: Hessian(t.tensors[0].shape[t.axis], self.device or t.tensors[0].device) for t in matrices}
        tokens = {group[0]: RoutedTokens(group, self.device) for group in groups if group[0].is_stack}
        for run in runs:
            (exact, exact_calls), (quantized, calls) = (_inputs(run, firsts, kind) for kind in (False, True))
            with without_autocast():
                for target, rows in quantized.items():
                    group = by_first[target]
                    slopes = None if self.gradients is None else self.gradients.slopes(group, run.batch, len(rows))
                    like = target.empty_cast()
                    hessians[target].add(as_multiplied(rows, like), rotated(exact.get(target), like), slopes=slopes)
                for target, routed in calls.items():
                    tokens[target].add(run.batch, routed, exact_calls[target])
        with without_autocast():
            for group in groups:
                if group[0].is_stack:
                    self._round_stacks(group, tokens.pop(group[0]))
                else:
                    hessian = hessians.pop(group[0])
                    self.packed |= (packed := round_group(group, hessian, self.gradients))
                    self.undersampled += packed if hessian.tokens < len(hessian.matrix) else []
                self.waiting.difference_update(group)

    def _round_stacks(self, group: Group, tokens: RoutedTokens) -> None:
        earlier = {key: t for user in group[0].users for key, t in self._stand_ins(user.module, None).items()}
        for target, packed, few in tokens.round(earlier):
            self.packed[target], self.undersampled_experts[target] = packed, few
            # Most routers neglect some experts, however many batches there are.
            self.undersampled += [target] if 2 * few > len(packed) else []


def _inputs(
    run: _Run, targets: list[Target], quantized: bool
) -> tuple[dict[Target, torch.Tensor], dict[Target, list[Routed]]]:
    """Those of matrices, and those of stacks."""
    rows: dict[Target, list[torch.Tensor]] = defaultdict(list)
    calls: dict[Target, list[Routed]] = defaultdict(list)
    unseen = {target for target in targets if run.uses[target]}

    def keep(target: Target, kept: list[Any], value: Any) -> None:
        kept.append(value)
        if len(kept) >= run.uses[target]:
            unseen.discard(target)
        if not unseen:
            raise _SeenEnough

    def listen(target: Target, x: torch.Tensor) -> None:
        keep(target, rows[target], run.batch.real_rows(x, target.name).clone())

    def listen_to_experts(target: Target, routed: Routed) -> None:
        keep(target, calls[target], routed._replace(x=routed.x.clone()))

    if unseen:
        with contextlib.suppress(_SeenEnough), hooked(targets, listen, listen_to_experts):
            run.call(quantized)
    return {target: torch.cat(parts) for target, parts in rows.items()}, calls
