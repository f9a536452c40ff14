"""The verdicts, and the rules that lead from the tests' statistics to them."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from statistics import NormalDist
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from icitris_learn.diagnostics.checks.findings import format_names

Status = Literal["trusted", "doubtful", "untested"]

MIN_INTERVENTIONS, MIN_STEPS = 30, 100
MAX_DEPENDENCE, MIN_AUC, MIN_AGREEMENT = 0.3, 0.55, 0.8
MAX_PREDICTABILITY = 0.2  # of one block from another that is not its descendant
# The nats a step that slight errors in the latents give to an edge that is not there.
MIMICKED_GAIN, CONFIDENT = 0.03, 0.9
MIN_RETAINED_GAIN = 0.5  # of an edge's training gain; below it, the confidence falls in proportion
# Each limit's second term is divided by the number of interventions, or by its square root.
MAX_LEAKAGE, CHANCE_LEAKAGE = 0.03, 5.0
MIN_INFORMATION, CHANCE_INFORMATION = 0.02, 3.0
MAX_INCOMPLETENESS, INCOMPLETENESS_NOISE = 0.35, 2.0
INFORMATION_WEIGHT = 4.0  # a bit that the block lacks, in units of `unexplained_effect`
MAX_EXCESS_INFORMATION = 0.05  # beyond it the probe is weak, which says nothing for the block
MAX_DISCRIMINATOR_ACCURACY = 0.6


@dataclass(frozen=True)
class VariableVerdict:
    """One variable. A statistic is None where it was not measured.

    Attributes:
        status: `untested` if the held-out steps cannot tell.
        reason: In plain words.
        interventions: The held-out steps that target it.
        target_auc: How well its block tells its target; 0.5 is chance.
        dependence: The fraction of its block's variance that is predictable while it is targeted.
        agreement: The fraction that the same block of a restart tells, as the median over restarts.
        leakage: How much of the previous frame its targeted block predicts, in the worst direction.
        information: The bits that its block gives about its target.
        probe_information: The same for a new encoder of the observations.
        unexplained_effect: How much of that encoder's block the target resets beyond this block.
    """

    name: str
    status: Status
    reason: str
    interventions: int
    target_auc: float | None = None
    dependence: float | None = None
    agreement: float | None = None
    leakage: float | None = None
    information: float | None = None
    probe_information: float | None = None
    unexplained_effect: float | None = None


@dataclass(frozen=True)
class EdgeVerdict:
    """One of the model's edges.

    Attributes:
        kind: `instant` or `temporal`.
        strength: The nats a step that it gained in training.
        held_out_gain: The same on held-out steps; None if there are too few.
        confidence: From 0 to 1, that this gain is more than errors in the latents would give.
    """

    cause: str
    effect: str
    kind: str
    strength: float
    held_out_gain: float | None
    confidence: float


@dataclass(frozen=True)
class UnassignedVerdict:
    """The unassigned block. It seems to be an instantaneous child of its `parents`."""

    reason: str
    parents: tuple[str, ...] = ()


@dataclass(frozen=True)
class Verdicts:
    """What the held-out steps say of a model.

    Attributes:
        discriminator_accuracy: In telling real steps from the model's; 0.5 is best.
        predictability: (K, K), at [i, j] the R² of block i from block j alone while i is targeted;
            NaN on the diagonal and where it was not measured.
    """

    variables: tuple[VariableVerdict, ...]
    edges: tuple[EdgeVerdict, ...]
    unassigned: UnassignedVerdict
    discriminator_accuracy: float | None
    held_out_steps: int
    restarts: int
    predictability: NDArray[np.float64] = field(compare=False, repr=False)

    @property
    def flagged(self) -> tuple[str, ...]:
        """The variables that are not trusted."""
        return tuple(each.name for each in self.variables if each.status != "trusted")

    @property
    def summary(self) -> str:
        count = len(self.variables)
        text = f"Trusted: {count - len(self.flagged)} of {count} variables."
        for status in ("doubtful", "untested"):
            if names := [each.name for each in self.variables if each.status == status]:
                text += f" {status.capitalize()}: {format_names(names)}."
        if self.unassigned.parents:
            text += " The unassigned block seems to break an assumption."
        return text

    @property
    def advice(self) -> str:
        """The summary, and then why each variable is flagged and what to try."""
        flagged = (each for each in self.variables if each.status != "trusted")
        return "\n".join([self.summary, *(f"- {each.name}: {each.reason}" for each in flagged)])

    @property
    def discriminator_summary(self) -> str:
        if self.discriminator_accuracy is None:
            return "There are too few held-out steps to tell."
        meaning = (
            "The model's steps are lifelike, though that alone does not make its variables right."
            if self.discriminator_accuracy <= MAX_DISCRIMINATOR_ACCURACY
            else "The model's steps are not lifelike. Wrong variables or edges cause that, but so "
            "do exact or discrete mechanisms, which its noise cannot imitate."
        )
        return (
            f"A network tells real steps from the model's own in {self.discriminator_accuracy:.0%} "
            f"of cases, where 50% is best. {meaning}"
        )

    def as_dict(self) -> dict[str, Any]:
        """Everything, as plain values for JSON."""
        matrix = [
            [None if math.isnan(x) else x for x in row] for row in self.predictability.tolist()
        ]
        return {"flagged": self.flagged, **asdict(self), "predictability": matrix}


def judge_variable(measured: VariableVerdict, is_probed: bool) -> VariableVerdict:
    """Return `measured` with the status and the reason that follow from them."""
    if reasons := list(_describe_failed_tests(measured)):
        return replace(measured, status="doubtful", reason=" ".join(reasons))
    reason = "It shows its interventions, and they cut it off from its parents and its past."
    reason += (
        " The observations show no effect of them that it lacks."
        if is_probed
        else " Give the training data to test whether it is complete."
    )
    reason += "" if measured.agreement is None else " Other trainings agree."
    return replace(measured, status="trusted", reason=reason)


def _describe_failed_tests(measured: VariableVerdict) -> Iterator[str]:
    information, count = measured.information or 0, measured.interventions
    if (
        measured.target_auc or 0
    ) < MIN_AUC or information < MIN_INFORMATION + CHANCE_INFORMATION / count:
        yield (
            "Its block does not show when it is intervened on. Check that its targets are right "
            "and take effect, or record more."
        )
    dependence, leakage = measured.dependence or 0, measured.leakage or 0
    if dependence > MAX_DEPENDENCE or leakage > MAX_LEAKAGE + CHANCE_LEAKAGE / count:
        yield (
            f"While it is intervened on, it still shares {max(dependence, leakage):.0%} of its "
            "variance with other variables or the past. It is mixed with them, or its "
            "interventions are not perfect. If they are, raise the effort or record more."
        )
    missing = max((measured.probe_information or 0) - information, -MAX_EXCESS_INFORMATION)
    incompleteness = (measured.unexplained_effect or 0) + INFORMATION_WEIGHT * missing
    if incompleteness > MAX_INCOMPLETENESS + INCOMPLETENESS_NOISE / math.sqrt(count):
        yield (
            "The observations show an effect of its interventions that its block lacks, so the "
            "block is incomplete. Raise the effort, try another seed or record more."
        )
    if measured.agreement is not None and measured.agreement < MIN_AGREEMENT:
        yield (
            f"Other trainings find only {measured.agreement:.0%} of it. Record more, or raise the "
            "effort."
        )


def note_joint_targets(verdict: VariableVerdict, latent_count: int) -> VariableVerdict:
    """For inferred targets, which cannot separate variables that are always hit together."""
    note = (
        f" Its {latent_count} latents are always hit together, so they may be several variables. "
        "Only an action that hits one of them alone would tell."
    )
    return replace(verdict, reason=verdict.reason + note) if latent_count > 1 else verdict


def judge_undersampled(name: str, interventions: int) -> VariableVerdict:
    reason = (
        f"There are too few held-out steps to tell: {interventions} target it, and the tests need "
        f"{MIN_INTERVENTIONS}. Record more."
    )
    return VariableVerdict(name, "untested", reason, interventions)


def judge_untargeted(name: str) -> VariableVerdict:
    return VariableVerdict(name, "untested", "It was never intervened on, so it has no block.", 0)


def compute_edge_confidence(
    strength: float, gain: float, error: float, *ends: VariableVerdict
) -> float:
    """Return a confidence from the training gain `strength`, and the held-out `gain` ± `error`.

    Mixed variables mimic edges, so the gain to exceed grows with the dependence of the `ends`.
    """
    mixing = max(MAX_DEPENDENCE if end.dependence is None else end.dependence for end in ends)
    mimicked = MIMICKED_GAIN + mixing
    confidence = NormalDist(mimicked, math.hypot(error, mimicked)).cdf(gain)
    retained = max(0.0, gain + 2 * error) / strength
    confidence *= min(1.0, retained / MIN_RETAINED_GAIN)
    return confidence if all(end.status == "trusted" for end in ends) else confidence / 2
