"""Formats tables and sizes for a terminal, and shows the progress bar."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence

from nuqcodec.cli.standard_streams import tolerate_closed_stderr
from nuqcodec.files import TensorInfo
from nuqcodec.models.pipeline.chunking import ProgressCallback

_MAX_PADDED_WIDTH = 100


def escape_unprintable(text: str) -> str:
    """Escape control characters in `text`. Names come from files, and must not inject terminal escape sequences."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_table(rows: Iterable[Sequence[object]], alignments: str) -> Iterator[str]:
    """Yield `rows` as lines with aligned columns. `alignments` holds "<" (left) or ">" (right) for each column."""
    cells = [[escape_unprintable(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _MAX_PADDED_WIDTH) for column in zip(*cells, strict=True)]
    for row in cells:
        columns = zip(row, alignments, widths, strict=True)
        yield "  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in columns).rstrip()


def format_size(nbytes: int) -> str:
    """Format a byte count with a decimal unit, such as "1.2 kB"."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{nbytes} B"


def format_bits_per_weight(infos: Iterable[TensorInfo]) -> str:
    """Format the mean bits per weight of the tensors in `infos`, or "-" if they have no elements."""
    infos = list(infos)
    weight_count = sum(info.size for info in infos)
    return f"{8 * sum(info.nbytes for info in infos) / weight_count:.2f}" if weight_count else "-"


@contextlib.contextmanager
def show_progress(label: str, unit: str = "weights") -> Iterator[ProgressCallback]:
    """Yield a progress callback that draws a bar on standard error.

    The bar is created on the first call, so it appears after any download's bar. If standard error is not a
    terminal, the bar is updated at most every 30 seconds.
    """
    from tqdm import tqdm

    with contextlib.ExitStack() as stack:
        bar = None

        @tolerate_closed_stderr()
        def update_bar(done: int, total: int) -> None:
            nonlocal bar
            if bar is None:
                interval = 0.1 if sys.stderr.isatty() else 30
                options = {"unit": f" {unit}", "unit_scale": True, "mininterval": interval, "maxinterval": 3 * interval}
                bar = tqdm(desc=label, total=total, **options)  # type: ignore[call-overload]
                stack.callback(tolerate_closed_stderr()(bar.close))
            bar.update(done - bar.n)

        yield update_bar
