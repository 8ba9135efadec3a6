"""The `pytorch` backend: tuned PyTorch, for CPUs and for the GPUs that the kernels do not support.

For an op `f`, `f` returns the result and the tensors to save for `f_backward`, and `supports_f` says whether they
accept given arguments. Both run outside autograd. The sizes at which they change code paths are in `thresholds.py`.
"""
