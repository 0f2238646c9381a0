"""What a checkpoint holds, from its headers alone."""

import math

from .reading import Checkpoint


def describe(checkpoint: Checkpoint) -> str:
    rows = [("tensor", "shape", "stored as", "activations")]
    for name in sorted(checkpoint.names):
        shape = "x".join(map(str, checkpoint.shape(name))) or "scalar"
        if name in checkpoint.decoded:
            rows.append((name, shape, f"{checkpoint.shards.tensors[name].dtype}, read as dense", ""))
        elif (packed := checkpoint.packed.get(name)) is None:
            rows.append((name, shape, checkpoint.shards.tensors[name].dtype, ""))
        else:
            spec = packed.spec
            blocks = "" if spec.block_size == 32 else f", blocks of {spec.block_size}"
            rotation = "" if spec.hadamard is None else f", hadamard {spec.hadamard}"
            rows.append((name, shape, spec.format + blocks + rotation, spec.activation or ""))
    rows += [(name, "", "tied", f"to {source}") for name, source in checkpoint.ties.items()]
    # Names come from the file, and must not steer the terminal.
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]

    values = {name: math.prod(checkpoint.shape(name)) for name in checkpoint.names}
    packed_share = sum(values[name] for name in checkpoint.packed) / max(sum(values.values()), 1)
    files = checkpoint.shards.metadata
    size = f"{sum(file.stat().st_size for file in files):,} bytes in {len(files)} file{'s' * (len(files) > 1)}"
    total = f"{len(checkpoint.packed)} of {len(values)} tensors are packed, {packed_share:.0%} of the values"
    layout = checkpoint.layout.name if checkpoint.packed or checkpoint.decoded else "dense"
    return "\n".join([*lines, f"Layout: {layout}. {total}. {size}."])
