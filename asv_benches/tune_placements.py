"""Print search/placements.h: for each grid, the trials that together leave the least weighted error.

The samples are synthetic, so real models are a fair test of the result.
"""

import itertools
import textwrap

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

TRIALS = 32
IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113.0])
# name: the grid, the sub-block's length, whether it has an offset, and how many trials are chosen as a set
GRIDS = {
    "affine_2": (np.arange(4.0), 16, True, 8),
    "affine_4": (np.arange(16.0), 32, True, 10),
    "affine_5": (np.arange(32.0), 32, True, 8),
    "scaled_3": (np.arange(-4.0, 4), 16, False, 14),
    "scaled_4": (np.arange(-8.0, 8), 32, False, 14),
    "scaled_5": (np.arange(-16.0, 16), 32, False, 12),
    "scaled_6": (np.arange(-32.0, 32), 16, False, 8),
    "scaled_8": (np.arange(-127.0, 128), 32, False, 1),
    "table": (IQ4_LEVELS, 32, False, 12),
}
OPENING = f"""\
/* Printed by asv_benches/tune_placements.py. Every effort takes a prefix of its grid's list. */
#ifndef NUQCODEC_SEARCH_PLACEMENTS_H
#define NUQCODEC_SEARCH_PLACEMENTS_H

#define NQ_MAX_TRIALS {TRIALS}

/* Where a trial lays a sub-block on the grid. With an offset, its lowest weight goes to `start` and its highest
 * `length` further. Without one, the weight of largest magnitude goes `length` from zero. */
typedef struct {{ float length, start; }} nq_placement;"""


def samples(span: int) -> tuple[Floats, Floats]:
    """Sub-blocks and their error weights, from light to heavy tails and from no importance to a very uneven one."""
    rng = np.random.default_rng(0)
    shape = (64, 256)
    values, weights = [], []
    for spread in (0, 0, 0.5, 1, 2):
        for x in (rng.normal(size=shape), rng.normal(size=shape), rng.standard_t(5, shape), rng.uniform(-1, 1, shape)):
            x = x / x.std(1, keepdims=True)
            values.append(x.reshape(-1, span))
            weights.append((np.sqrt(2 + x * x) * rng.lognormal(0, spread, shape)).reshape(-1, span))
    w = np.concatenate(weights)
    return np.concatenate(values), w / w.sum(1, keepdims=True)


def candidates(grid: Floats, affine: bool) -> list[tuple[float, float]]:
    """(length, start) pairs. Without an offset, the first is plain rounding."""
    if affine:
        overhangs = np.arange(-2.2, 1.35, 0.1)
        return [
            (grid[-1] + low + high, -low)
            for low, high in itertools.product(overhangs, overhangs)
            if low + high > -grid[-1] / 2
        ]
    lengths = np.arange(0.5, 1.7, 0.0125 if len(grid) < 64 else 0.1 / -grid[0]) * -grid[0]
    first = grid[-1] if grid[-1] == -grid[0] else grid[0]
    return [(first, 0.0)] + [
        (sign * round(length, 2), 0.0) for sign in (-1, 1) for length in lengths if length < 10 - grid[0] * 1.1
    ]


def errors(x: Floats, w: Floats, grid: Floats, affine: bool, length: float, start: float) -> Floats:
    """The error of each sub-block after one trial and a least-squares fit."""
    if affine:
        position = (x - x.min(1, keepdims=True)) / np.ptp(x, axis=1, keepdims=True) * length + start
    else:
        position = x / np.take_along_axis(x, abs(x).argmax(1)[:, None], 1) * length
    codes = grid[np.searchsorted((grid[1:] + grid[:-1]) / 2, position)]
    if affine:
        x, codes = (v - (w * v).sum(1, keepdims=True) for v in (x, codes))
    return np.asarray((w * x * x).sum(1) - (w * x * codes).sum(1) ** 2 / ((w * codes * codes).sum(1) + 1e-30))


def best_addition(table: Floats, chosen: list[int], among: list[int] | None = None) -> int:
    among = among or list(range(len(table)))
    least = table[chosen].min(0, initial=np.inf)
    return among[int(np.minimum(table[among], least).sum(1).argmin())]


def choose(table: Floats, default: int, fixed: list[int]) -> list[int]:
    """An order whose first `default` entries cannot be improved by one swap, and whose other prefixes are greedy."""
    chosen = list(fixed)
    while len(chosen) < default:
        chosen.append(best_addition(table, chosen))
    for _, i in itertools.product(range(4), range(len(fixed), default)):
        chosen[i] = best_addition(table, chosen[:i] + chosen[i + 1 :])
    ordered = list(fixed)
    while len(ordered) < TRIALS:
        ordered.append(best_addition(table, ordered, [c for c in chosen if c not in ordered]))
    return ordered


def main() -> None:
    print(OPENING)
    for name, (grid, span, affine, default) in GRIDS.items():
        x, w = samples(span)
        placements = candidates(grid, affine)
        table = np.array([errors(x, w, grid, affine, *placement) for placement in placements])
        chosen = [placements[i] for i in choose(table, default, [] if affine else [0])]
        entries = ", ".join(
            f"{{{length:.5g},~{round(start, 2) + 0:g}}}" if affine else f"{{{length:.5g}}}" for length, start in chosen
        )
        body = textwrap.fill(entries, 120, initial_indent="    ", subsequent_indent="    ").replace("~", " ")
        print(f"\nstatic const nq_placement nq_{name}_placements[NQ_MAX_TRIALS] = {{\n{body}\n}};")
    print("\n#endif")


if __name__ == "__main__":
    main()
