"""Benchmarks and profiling. They run from the root of a checkout; docs/benchmarks.md gives the commands."""
