"""mx-tensor quantize."""

import argparse
import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from ..checkpoint.files.paths import destination, expanded
from ..checkpoint.files.shards import weight_files
from ..checkpoint.layouts import layout_named
from ..checkpoint.layouts.layout import Layout
from ..checkpoint.plans import format_or_dense, load_plan, save_plan
from ..integrations.lazy import module_needing_transformers, module_that_rewrites
from ..numerics.formats import as_format
from ..workflow.calibrated import EFFORTS
from ..workflow.config import MXInferenceConfig
from ..workflow.naming import check_patterns_match, with_exact_names, without_overruled
from ..workflow.patterns import Patterns, pattern_for
from ..workflow.sensitivity.sizes import DENSE, size_in_bytes
from .options import add_sample_options, at_least, open_for_conversion, sample_and_device

_CALIBRATION_WINDOWS = 16
_SETTINGS = ("activation", "rounding", "activation_rounding", "block_size", "hadamard")
_FORMATS_FOR_SIZE = "mxfp4,nvfp4,mxfp6,mxfp8"


def add_quantize(commands: Any) -> argparse.ArgumentParser:
    quantize = commands.add_parser("quantize", help="quantize a transformers or diffusers model, a tensor at a time")
    quantize.set_defaults(run=functools.partial(_quantize, quantize))
    add = quantize.add_argument
    add("source", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    add(
        "--weight",
        action="append",
        default=[],
        metavar="[PATTERN=]FORMAT",
        help="such as mxfp4, nvfp4, mxfp8 or '*.down_proj=mxfp6'; repeatable: the first pattern that matches counts, "
        "and a bare format serves the rest",
    )
    add("--activation", metavar="FORMAT", help="left out, activations are not cast")
    add("--rounding", help="floor, ceil, rne or rceil; left out, each format's best")
    add("--activation-rounding", metavar="ROUNDING", help="for activations, in place of --rounding")
    add("--block-size", type=at_least(1), metavar="N", help="16, 32, 64 or 128; left out, 32. nvfp4 always has 16")
    add(
        "--hadamard",
        type=at_least(1),
        metavar="N",
        help="rotate inputs and weights in groups of 16, 32, 64 or 128; for 4-bit activations, with --calibration",
    )
    add("--skip", action="append", default=[], metavar="PATTERN", help="layers to leave dense, as '*.mlp'; repeatable")
    add("--size", help="choose the best mix whose weight files fit in this, such as 4.5GB; needs --calibration")
    add("--formats", metavar="FORMAT,...", help=f"those that --size chooses among; left out, {_FORMATS_FOR_SIZE}")
    add("--plan", type=expanded, metavar="FILE", help="take the layers' formats from this JSON file")
    add("--save-plan", type=expanded, metavar="FILE", help="write the layers' formats to this JSON file")
    add(
        "--calibration",
        metavar="TEXT_FILE",
        help="keep the outputs on this text or these JSON records; loads the whole model",
    )
    add("--effort", choices=EFFORTS, help="of the calibration; high also uses gradients, and tunes norms and biases")
    add_sample_options(quantize, _CALIBRATION_WINDOWS)
    return quantize


def _quantize(parser: argparse.ArgumentParser, options: argparse.Namespace) -> str:
    if not options.weight and options.size is None and options.plan is None:
        parser.error("give --weight, --size or --plan")
    layout = layout_named(options.layout)
    _check_options(options)
    size = None if options.size is None else size_in_bytes(options.size)
    configs, choices = _configs(options, layout)
    study = None
    if options.calibration is not None:
        study = sample_and_device(options, options.calibration, _CALIBRATION_WINDOWS)
    source = open_for_conversion(options)
    is_in_out = _is_plan_in_out(options, source.path)
    packing = module_that_rewrites(source, "packing")
    # All that can be refused from the headers comes first, since --size goes on to run the model.
    model = packing.model_to_quantize(source, options.out, configs, layout, is_calibrated=study is not None)
    configs = _for_model(configs, model, options, layout)
    if size is not None and study is not None:
        configs = module_needing_transformers("sizing").configs_for_size(source, size, configs, choices, layout, *study)
    # One that took long to find is saved before calibration can fail; but not into OUT, which must appear whole.
    if is_saved_first := size is not None and not is_in_out:
        _save_plan(configs, options)
    calibrate: Callable[[], Any] = dict
    if study is not None:
        # Later layers must not make up for the rounding of weights that are written as they were.
        names = [layer.name for layer in layout.dense_layers(model)] + packing.left_dense(source, configs, layout)
        dense: Patterns = dict.fromkeys(map(pattern_for, names))
        held = dense | configs | dense
        state = module_needing_transformers("language").calibrated_state
        calibrate = functools.cache(functools.partial(state, source, held, options.effort or "normal", *study))
    counts, written = packing.quantize_checkpoint(source, options.out, configs, layout, calibrate)
    if not is_saved_first:
        _save_plan(configs, options)

    formats = ", ".join(f"{fmt} ({count})" if len(counts) > 1 else fmt for fmt, count in counts.most_common())
    done = f"Quantized {counts.total()} weights to {formats}{'' if study is None else ', with calibration'}."
    if tuned := len({id(t) for t in calibrate().values() if t.ndim == 1}):
        done += f" Tuned {tuned} vectors, such as norms and biases."
    if size is None:
        return f"{done} {options.out} holds {written:,} bytes of tensors."
    files = sum(file.stat().st_size for file in weight_files(options.out) if file.suffix == ".safetensors")
    return f"{done} The weight files in {options.out} take {files:,} bytes, {files / size:.1%} of {options.size}."


def _check_options(options: argparse.Namespace) -> None:
    if options.size is not None and options.plan is not None:
        raise ValueError("--size makes a plan, and --plan reads one; give one of them. To write it, use --save-plan")
    if options.size is not None and options.calibration is None:
        raise ValueError("--size measures each layer on a sample of text; add --calibration TEXT_FILE")
    if options.formats is not None and options.size is None:
        raise ValueError("--formats are those that --size chooses among; add --size, or use --weight")
    if options.plan is not None and any(getattr(options, name) for name in _SETTINGS):
        raise ValueError("a plan has each layer's activation, rounding, block_size and hadamard; set them there")
    if options.calibration is None and (options.windows or options.window_length or options.device):
        raise ValueError("--windows, --window-length and --device are for calibration; add --calibration TEXT_FILE")
    if options.calibration is None and options.effort == "high":
        raise ValueError("--effort is that of the calibration; add --calibration TEXT_FILE")
    if options.save_plan is not None:
        plan = destination(options.save_plan)
        folder = next(parent for parent in (*plan.parents, plan) if parent.exists())
        if plan.is_dir() or plan == destination(options.out) or not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise ValueError(f"cannot write a plan to {options.save_plan}; give a file in a folder that can be written")
        if _holds_other_than_a_plan(plan):
            raise FileExistsError(
                f"{options.save_plan} exists and is not a valid plan; give --save-plan another name, or remove it"
            )
        if plan.exists() and not options.overwrite:
            raise FileExistsError(f"{options.save_plan} exists; give --save-plan another name, or add --overwrite")


def _holds_other_than_a_plan(path: Path) -> bool:
    if not path.is_file():
        return path.exists()
    with contextlib.suppress(OSError, ValueError):
        load_plan(path)
        return False
    return path.stat().st_size > 0


def _is_plan_in_out(options: argparse.Namespace, source: Path) -> bool:
    """Raises if it would take the place of a file that is written or copied there."""
    if options.save_plan is None or (out := destination(options.out)) not in destination(options.save_plan).parents:
        return False
    name = destination(options.save_plan).relative_to(out)
    if ".safetensors" in name.suffixes or _holds_other_than_a_plan(source / name):
        raise ValueError(f"{options.save_plan} would replace a file of the checkpoint; give --save-plan another name")
    return True


def _configs(options: argparse.Namespace, layout: Layout) -> tuple[Patterns, dict[str, MXInferenceConfig]]:
    """Those by pattern, in the order in which they count; and by format, those for --size to choose among."""
    named: list[tuple[str, str]] = []
    bare = []
    for text in options.weight:
        pattern, equals, fmt = (part.strip() for part in text.rpartition("="))
        if equals and not (pattern and fmt):
            raise ValueError(f"--weight takes FORMAT or PATTERN=FORMAT, such as '*.down_proj=mxfp6', not {text!r}")
        if equals:
            named.append((pattern, format_or_dense(fmt)))
        else:
            bare.append(as_format(fmt).value)
    if bare and options.size is not None:
        raise ValueError(f"--weight {bare[0]} would leave --size nothing to choose; give a pattern, or use --formats")
    if len(set(bare)) > 1:
        warnings.warn(f"of the formats without a pattern only the last counts, which is {bare[-1]}", stacklevel=2)
    named += [(layout.packs, fmt) for fmt in bare[-1:]]
    listed = [] if options.size is None else (options.formats or _FORMATS_FOR_SIZE).replace(",", " ").split()
    if options.size is not None and not listed:
        raise ValueError(f"--formats is empty; give some, such as {_FORMATS_FOR_SIZE}")
    choices = [fmt.value for fmt in sorted(map(as_format, listed), key=lambda fmt: fmt.bits)]
    by_format = _by_format([*choices, *(fmt for _, fmt in named if fmt != DENSE)], options)

    entries = [(pattern, by_format.get(fmt)) for pattern, fmt in named]
    if options.plan is not None:
        at = len(entries) - bool(bare)
        entries[at:at] = (plan := load_plan(options.plan)).items()
        if bare and (covering := next((pattern for pattern in ("*", layout.packs) if pattern in plan), None)):
            warnings.warn(
                f'--weight {bare[-1]} has no effect, since "{covering}" in {options.plan} comes first; edit that entry',
                stacklevel=2,
            )
    configs: Patterns = dict.fromkeys(options.skip)
    for pattern, config in entries:
        configs.setdefault(pattern, config)
    return configs, {fmt: by_format[fmt] for fmt in choices}


def _by_format(formats: list[str], options: argparse.Namespace) -> dict[str, MXInferenceConfig]:
    """--block-size and --rounding are for the formats that have a choice. If none has, the config refuses them."""
    fixed = {fmt for fmt in formats if as_format(fmt).has_tensor_scale}
    spared = fixed if fixed != set(formats) else set()
    casts = options.activation is not None and not as_format(options.activation).has_tensor_scale
    rounds_activation = casts and options.activation_rounding is None
    return {
        fmt: MXInferenceConfig(
            weight=fmt,
            activation=options.activation,
            rounding=None if fmt in spared and not rounds_activation else options.rounding,
            activation_rounding=options.activation_rounding,
            block_size=None if fmt in spared else options.block_size,  # type: ignore[arg-type]
            hadamard=options.hadamard,
        )
        for fmt in formats
    }


def _for_model(configs: Patterns, model: nn.Module, options: argparse.Namespace, layout: Layout) -> Patterns:
    check_patterns_match(model, [pattern for pattern, config in configs.items() if config and pattern != layout.packs])
    if options.plan is not None:
        first = {*options.skip, *(text.rpartition("=")[0].strip() for text in options.weight if "=" in text)}
        configs = without_overruled(model, configs, first)
    return with_exact_names(model, configs)


def _save_plan(configs: Patterns, options: argparse.Namespace) -> None:
    if options.save_plan is not None:
        save_plan(configs, options.save_plan)
