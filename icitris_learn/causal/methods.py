"""The paper's methods, each as a choice of prior and of edges for the one trainer."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from icitris_learn.causal.edges import Edges, Enco, FixedEdges, Notears
from icitris_learn.causal.parts import Parts
from icitris_learn.causal.priors import AutoregressivePrior, Prior
from icitris_learn.nn.optim import ramp

# ENCO's edges are heavily penalized and never certain. A leak from one block into another then
# lowers the likelihood, because the edge that would explain it is rarely sampled.
ENCO_SPARSITY = 0.6
ENCO_CERTAINTY = 2.5
NOTEARS_SPARSITY = 0.01
GRAPH_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class Method:
    """What the prior assumes while the variables are learned.

    Attributes:
        instant: The instantaneous parents: from a graph learner, none, or all earlier latents.
        has_blocks: Whether each target resets a block. If not, each latent is its own block, and
            takes all targets as inputs.
        parts: Those of the paper's that replace or join the default learner's.
    """

    instant: Literal["enco", "notears", "none", "all earlier"]
    has_blocks: bool = True
    parts: Parts = field(default_factory=Parts)

    @property
    def learns_edges(self) -> bool:
        return self.instant in ("enco", "notears")

    @property
    def is_baseline(self) -> bool:
        """A baseline starts from the shared features alone, without iCITRIS's initialization."""
        return not self.learns_edges

    @property
    def graph_sample_count(self) -> int:
        """The number of graphs that ENCO samples for each example."""
        return GRAPH_SAMPLE_COUNT if self.parts.multi_sample_enco else 1

    def get_graph_learning_rate_scale(self, progress: float, start: float) -> float:
        """Without the paper's schedule, the scale is 0 until `start`, and then 1."""
        if self.parts.graph_schedule:
            return ramp(progress, *self.parts.config.graph_ramp)
        return float(progress > start)

    def prior(
        self, assignment: Tensor, width: int, components: int, persistence: Tensor | None = None
    ) -> Prior:
        if self.has_blocks:
            prior_type = AutoregressivePrior if self.parts.autoregressive_prior else Prior
            return prior_type(assignment, width, components, persistence)
        singleton_blocks, targets = torch.arange(len(assignment)), int(assignment.max()) + 1
        return Prior(singleton_blocks, width, components, target_inputs=targets)

    def edges(self, blocks: int, updates: float) -> Edges:
        """Return the graph distribution. `blocks` is V, and `updates` its number of steps."""
        if self.instant == "enco":
            return Enco(
                torch.zeros(blocks, blocks), ENCO_SPARSITY, ENCO_CERTAINTY, self.graph_sample_count
            )
        if self.instant == "notears":
            return Notears(blocks, NOTEARS_SPARSITY, 0.7 * updates)
        if self.instant == "all earlier":
            return FixedEdges.in_order(torch.ones(blocks, blocks).triu(1))
        return FixedEdges.temporal(blocks)


METHODS = {
    "icitris-enco": Method("enco"),
    "icitris-notears": Method("notears"),
    "citris": Method("none"),
    "ivae": Method("none", has_blocks=False),
    "ivae-ar": Method("all earlier", has_blocks=False),
}
