"""Workloads, synthetic models and timing utilities that the benchmarks share."""
