"""Causal3DIdent: a colored object rotates and moves above a floor, under a moving spotlight."""
