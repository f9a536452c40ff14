"""Causal Pinball: paddles move a ball, the ball lights bumpers, and lights score."""
