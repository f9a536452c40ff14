"""Torch modules and optimizers. This package contains no training loop."""
