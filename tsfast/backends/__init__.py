"""The `reference` and `pytorch` backends. The `triton` backend is the package `tsfast_kernels`."""
