"""Test Triton kernels without a GPU. This code patches Triton's internals, so it is not part of the package."""
