"""The causal model as torch modules: priors, graph distributions, dynamics and methods."""
