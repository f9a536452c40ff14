"""Verdicts on a model from held-out steps. Nothing here reads ground truth."""
