"""Metrics against ground truth, which is passed in as arrays. Training never imports this."""
