"""Wrappers for the environments."""
