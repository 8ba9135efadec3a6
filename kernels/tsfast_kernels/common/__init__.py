"""What the kernels of all ops share: launching and compilation, tile access, dropout and matmul operands."""

from .compilation import count_workers, start_hashing_triton, submit_compilations
from .launcher import record_launches

__all__ = ["count_workers", "record_launches", "start_hashing_triton", "submit_compilations"]
