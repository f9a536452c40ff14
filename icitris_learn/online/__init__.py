"""Learning from transitions as they arrive."""
