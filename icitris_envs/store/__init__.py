"""Buffers of transitions, on disk and in memory, and the ground truth kept beside them."""
