"""Which tile of a grouped matmul a program takes. Offsets are read on the device, so the grid is an upper bound.

The input's rows are in groups, one for each expert, and rows past the last offset are one more, which gives zeros.
"""

import triton
import triton.language as tl


def most_row_tiles(rows: int, experts: int, tile_m: int, has_offsets: bool) -> int:
    if not has_offsets:
        return experts * triton.cdiv(rows // experts, tile_m)
    return (rows + min(experts + 1, rows) * (tile_m - 1)) // tile_m


def group_slots(experts: int) -> int:
    """The length of `locate`'s `group`."""
    return max(32, triton.next_power_of_2(experts))


@triton.jit
def locate(
    OFFSETS: tl.tensor, group: tl.tensor, experts: tl.tensor, rows: tl.tensor, across: tl.tensor, TILE_M: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The program's expert, its first row, the end of its group, and which of the `across` tiles of columns it has.

    `group` counts from 0. Without OFFSETS the groups are equal. For the rows past the last offset the expert is
    `experts`, and a program that is left over gets a first row past the end.
    """
    slot = tl.program_id(0) // across
    if OFFSETS is None:
        size = rows // experts
        count = (size + TILE_M - 1) // TILE_M
        expert = slot // count
        start, end, before = expert * size, (expert + 1) * size, expert * count
    else:
        # Clamped, so that no offsets can lead outside the matrices.
        starts = tl.minimum(tl.maximum(tl.load(OFFSETS + group - 1, (group > 0) & (group < experts), 0), 0), rows)
        ends = tl.minimum(tl.maximum(tl.load(OFFSETS + group, group < experts, 0), starts), rows)
        counts = (ends - starts + TILE_M - 1) // TILE_M
        is_before = (tl.cumsum(counts, 0) <= slot) & (group < experts)
        expert, before = tl.sum(is_before.to(tl.int32), 0), tl.sum(tl.where(is_before, counts, 0), 0)
        start = tl.max(tl.where(is_before, ends, 0), 0)
        end = tl.where(expert == experts, rows, tl.max(tl.where(group == expert, ends, 0), 0))
        count = tl.maximum((end - start + TILE_M - 1) // TILE_M, 1)
    # Programs that read the same weights are neighbours, so that they find them in the cache.
    place = tl.program_id(0) - before * across
    return expert, tl.where(place < count * across, start + place % count * TILE_M, end), end, place // count


@triton.jit
def extent(OFFSETS: tl.tensor, group: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first row of one group, and how many it has. Clamped, as in `locate`."""
    start = tl.minimum(tl.maximum(tl.load(OFFSETS + group - 1, group > 0, 0), 0), rows)
    return start, tl.minimum(tl.maximum(tl.load(OFFSETS + group), start), rows) - start
