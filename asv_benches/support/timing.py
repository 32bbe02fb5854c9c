"""Times functions and processes, and prints the results, for the comparison commands."""

import os
import subprocess
import time
import timeit
from collections.abc import Callable

import nuqcodec as nq


def measure_seconds(*calls: Callable[[], object], round_count: int = 7, calls_per_round: int = 1) -> list[float]:
    """Return the minimum seconds per call of each function. Rounds are interleaved, so drift affects all equally."""
    rounds = [
        [timeit.timeit(call, number=calls_per_round) / calls_per_round for call in calls] for _ in range(round_count)
    ]
    return [min(samples) for samples in zip(*rounds, strict=True)]


def measure_process(command: list[str]) -> tuple[float, float]:
    """Run `command`, and return its wall time in seconds and its peak RSS in megabytes. Linux only."""
    os.sync()
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        raise RuntimeError(f"command {command} failed with exit code {os.waitstatus_to_exitcode(wait_status)}")
    return time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e6


def run_with_threads(thread_count: int, call: Callable[[], object]) -> None:
    """Run `call` with `thread_count` nuqcodec threads, and then set the thread count to 1."""
    nq.set_num_threads(thread_count)
    call()
    nq.set_num_threads(1)


def print_table(title: str, rows: list[list[str]]) -> None:
    """Print `title` and `rows`, with the first column left-aligned and the others right-aligned."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]).rstrip() for label, *cells in rows)
    print(f"\n{title}", *lines, sep="\n", flush=True)
