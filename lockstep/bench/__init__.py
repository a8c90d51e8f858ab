"""Benchmarks: offline throughput beside the machine's limits, and load on a server."""
