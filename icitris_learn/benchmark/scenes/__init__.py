"""Synthetic scenes with a known causal model: their generator, renderers and scorer."""

import os

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # or a banner goes to standard output
