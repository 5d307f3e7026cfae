"""Triton kernels that stand in for torch functions on a GPU. Only `dispatch` and `recompute` load without Triton."""
