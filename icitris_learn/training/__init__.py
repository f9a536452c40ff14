"""The training pipeline, its stages and their checkpoints."""
