"""Lets a GPU kernel stand in for a torch function. The kernels themselves are in moments/gpu and linalg/gpu.py."""
