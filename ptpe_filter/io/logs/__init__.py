"""Read logs as people and instruments save them, and write tables of results. Nothing here imports PyTorch."""
