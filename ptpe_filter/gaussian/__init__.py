"""Beliefs, the spaces that they live in, and the algebra of predicting, correcting and smoothing them, in PyTorch.

The algebra takes one flat axis of tracks, written B. N counts the whole state, and n the model's own states.
"""
