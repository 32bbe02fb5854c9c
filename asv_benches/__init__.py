"""The asv suites (`bench_*.py`), and commands that compare nuqcodec with other libraries or tune it.

Constraints that asv imposes:

- It stores results under the benchmark's module, class, method and parameters, so renaming one discards its history.
- It runs these files against other commits of nuqcodec. Benchmarks therefore use only the documented public API.
- It imports every module in this package, commands included, in an environment that may hold only nuqcodec. Internal
  modules of nuqcodec and optional packages (torch, the CUDA libraries) are therefore imported inside functions.
- It treats any function named `time_*`, `timeraw_*`, `track_*`, `mem_*` or `peakmem_*` as a benchmark, and skips a
  benchmark whose `setup` raises NotImplementedError.
"""
