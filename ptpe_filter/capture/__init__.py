"""From a PyTorch callable to a Program: a flat list of affine maps, one-input units and products."""
