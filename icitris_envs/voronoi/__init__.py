"""Voronoi: a random causal system, entangled and shown as the hues of cells."""
