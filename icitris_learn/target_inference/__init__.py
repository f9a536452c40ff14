"""Intervention targets, inferred from actions. docs/actions.md explains the method."""
