"""Triton kernels that stand in for torch functions on a GPU. `fusion` loads them by name, at first use."""
