"""Defects that keep data from identifying the variables.

`icitris check` and training run the same checks.
"""
