"""The learner's parts as torch modules, for building on. docs/research.md gives their shapes."""

from icitris_learn.causal.dynamics import Dynamics
from icitris_learn.causal.edges import Enco, FixedEdges, Notears
from icitris_learn.causal.priors import Prior
from icitris_learn.nn.encoders import ConvolutionalAutoencoder
from icitris_learn.nn.flows import AutoregressiveFlow, Flow
from icitris_learn.nn.transforms import Autoencoder

__all__ = [
    "Autoencoder",
    "AutoregressiveFlow",
    "ConvolutionalAutoencoder",
    "Dynamics",
    "Enco",
    "FixedEdges",
    "Flow",
    "Notears",
    "Prior",
]
