"""Whether each target has an effect, in the transition that it labels, that cuts off the past."""

import math
from collections.abc import Iterator

import numpy as np

from icitris_learn.data import TransitionDataset, get_chunk_size, to_float_rows
from icitris_learn.diagnostics.checks import persistence
from icitris_learn.diagnostics.checks.findings import Finding, Severity, format_names
from icitris_learn.diagnostics.checks.traces import LagScores, StepSample, score_value_changes
from icitris_learn.limits import is_image
from icitris_learn.nn.encoders import PCAEncoder
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.pca import SAMPLE_SIZE, fit_pca_encoder

# Each sample size is (interventions per variable, observation values read). The initial sample
# accepts most variables and rejects none; the larger ones are for the undecided variables.
INITIAL_SAMPLE_SIZE = 150, 2**26
LARGER_SAMPLE_SIZES = (600, 2**27), (2500, 2**28)
INITIAL_PCA_FRAME_COUNT = 400
MAX_PCA_VALUES = 2**26
MIN_INTERVENTIONS = 30
MAX_TOTAL_INTERVENTIONS = 10_000
MAX_LATE_TO_CONFIRM = 3
# Thresholds of z-scores.
CHANCE_SCORE = 2.5
WEAK_SCORE = 4.0
STRONG_SCORE = 6.0
# The own transition's largest score, as a fraction of a neighbor's. An intervention leaves an
# unusual state, which is predicted poorly, so late targets keep much of their score.
EARLY_FRACTION = 1 / 3
LATE_FRACTION = 0.6
# The largest backward own score of late targets, as a multiple of their backward and forward scores
# in the previous transition. For an agent's targets, these ratios are about 2 and 1.
LATE_BACKWARD_RATIO = 1.2
LATE_FORWARD_RATIO = 0.55
# For an agent's early targets: the least ratio of the next transition's score to the own one.
AGENT_FORWARD_RATIO = 0.1
AGENT_BACKWARD_RATIO = 1.3
# An absent effect is an error if a weak one would have been detected: with this many interventions,
# or where the median effect size of the other variables would have given this score.
SUFFICIENT_SUPPORT = 2000
SUFFICIENT_SCORE = 20.0
# A low score counts at all only with this many interventions per component, within these limits.
SUPPORT_PER_COMPONENT = 20
SUPPORT_LIMITS = 80, 800
MAX_UNEXPLAINED_FRACTION = 0.2  # of any one pixel's or sensor's variance

FORCE_REMEDY = "If you are sure of the targets, train with --force (force=True)"
PERFECT_REMEDY = (
    "A target must mark that its variable was set to a value independent of the state, not that "
    "it was pushed; see InjectInterventions. For a velocity that no sensor reads, try --stack 2"
)
MESSAGES: dict[str, tuple[Severity, str, str]] = {
    "early_targets": (
        "error",
        "the targets of {} are logged a step early: their effect shows in the next step",
        "If each row holds an observation and the targets chosen after it, add --early-targets "
        "(early_targets=True); otherwise move those targets down one row. " + FORCE_REMEDY,
    ),
    "late_targets": (
        "error",
        "the targets of {} are logged a step late: their effect shows in the step before",
        "Move those targets up one row, to the observation that they produced, or leave out "
        "--early-targets. " + FORCE_REMEDY,
    ),
    "no_trace": (
        "error",
        "interventions on {} have no effect on the observations",
        "Check that they take effect, that the observations show them, and that the rows line "
        "up; or leave those targets out. For a velocity, try --stack 2. " + FORCE_REMEDY,
    ),
    "imperfect_targets": (
        "error",
        "the targets of {} are not perfect interventions: the previous observation predicts "
        "their steps as well as any other",
        f"{PERFECT_REMEDY}. {FORCE_REMEDY}",
    ),
    "soft_targets": (
        "warning",
        "the targets of {} may not be perfect interventions: no combination of the sensors "
        "becomes independent of the previous observation",
        PERFECT_REMEDY,
    ),
    "faint_trace": (
        "warning",
        "interventions on {} have no clear effect in the step that they label, though they may be "
        "too few, or their effect too small, for this test",
        "Check that they take effect and that their rows line up, or record more of them",
    ),
    "reactive_targets": (
        "note",
        "the targets of {} depend strongly on the observation before theirs",
        "That is as expected if they were chosen from it; if not, they are logged a step late",
    ),
}


def check_effects(data: TransitionDataset, stack: int) -> Iterator[Finding]:
    variables, has_images = data.targeted, is_image(data.observation_shape)
    encoder = _fit_encoder(data, INITIAL_PCA_FRAME_COUNT if has_images else SAMPLE_SIZE)
    if stack * encoder.output_count < len(variables):
        encoder = _fit_encoder(data, SAMPLE_SIZE)
    if (rank := stack * encoder.output_count) < len(variables):
        yield Finding(
            "error",
            "few_directions",
            tuple(data.variable_names[i] for i in variables),
            f"the observations have rank {rank}, but {len(variables)} variables are targeted",
            "Record observations that depend on every variable",
        )
        return

    kinds, is_agent_early = _classify_targets(data, encoder, stack)
    if not has_images and stack == 1:
        kinds = persistence.revise_kinds(kinds, data, encoder)
    kinds[is_agent_early] = ""
    if (kinds != "").any() and not _explains_every_value(encoder, data):
        kinds = _allow_for_small_variables(kinds, data)
    kinds[is_agent_early] = "early_targets"
    for kind, (severity, cause, remedy) in MESSAGES.items():
        if names := tuple(data.variable_names[i] for i in variables[kinds == kind]):
            yield Finding(severity, kind, names, cause.format(format_names(names)), remedy)


def _fit_encoder(data: TransitionDataset, max_frame_count: int) -> PCAEncoder:
    shape, context = data.observation_shape, TrainingContext.create()
    limit = max(INITIAL_PCA_FRAME_COUNT // 2, MAX_PCA_VALUES // math.prod(shape))
    frames = data.get_evenly_spaced_frames(min(max_frame_count, limit, data.frame_count))
    return fit_pca_encoder(lambda i: data.read(frames[i]), len(frames), shape, context)


def _explains_every_value(encoder: PCAEncoder, data: TransitionDataset) -> bool:
    """Return whether the components reconstruct every pixel or sensor, so that none hides."""
    frames = data.get_evenly_spaced_frames(min(257, get_chunk_size(data.observation_shape)))
    rows = to_float_rows(data.read(frames))
    errors, variances = (encoder.inverse(encoder(rows)) - rows).var(0), rows.var(0)
    return bool((errors < MAX_UNEXPLAINED_FRACTION * variances)[variances > 0].all())


def _allow_for_small_variables(kinds: np.ndarray, data: TransitionDataset) -> np.ndarray:
    """Revise the `kinds` that rest on a low score, which a variable outside the components gets."""
    kinds = kinds.copy()
    for index in np.flatnonzero(np.isin(kinds, ["no_trace", "faint_trace", "early_targets"])):
        if score_value_changes(data, data.targeted[index]) > STRONG_SCORE:
            kinds[index] = ""
    is_error = np.isin(kinds, ["no_trace", "early_targets", "late_targets"])
    if (kinds == "").any():  # the rows line up for some variable, and so probably for all
        kinds[is_error] = "faint_trace"
    return kinds


def _classify_targets(
    data: TransitionDataset, encoder: PCAEncoder, stack: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each targeted variable's key in `MESSAGES` or "", and `_find_agent_early`'s mask."""
    variables = data.targeted

    def draw_sample(selected: np.ndarray, max_count: int, max_values: int) -> StepSample:
        values_per_intervention = (3 + stack) * len(selected) * math.prod(data.observation_shape)
        count = min(max_count, max(MIN_INTERVENTIONS, max_values // values_per_intervention))
        count = min(count, MAX_TOTAL_INTERVENTIONS // len(selected))
        return StepSample(data, encoder, selected, count, stack)

    initial = draw_sample(variables, *INITIAL_SAMPLE_SIZE)
    previous, own, following = initial.score_forward()
    is_agent_early = np.zeros(len(variables), bool)
    is_suspect = following > np.maximum(previous, AGENT_FORWARD_RATIO * own).clip(min=CHANCE_SCORE)
    if (is_suspect & (own > CHANCE_SCORE)).mean() > 0.5:
        is_agent_early = _find_agent_early(draw_sample(variables, *LARGER_SAMPLE_SIZES[0]))

    is_strong = own > STRONG_SCORE
    effect_sizes = own[is_strong] / np.sqrt(initial.support[is_strong])
    effect_size = np.median(effect_sizes) if is_strong.any() else 0.0
    is_accepted = is_strong & (own > np.maximum(previous, following))
    kinds = np.full(len(variables), "", object)
    undecided = np.flatnonzero(~is_accepted & ~is_agent_early)
    for size in LARGER_SAMPLE_SIZES:
        # So many late variables are not chance, and the last sample would be slow.
        if not len(undecided) or (kinds == "late_targets").sum() > MAX_LATE_TO_CONFIRM:
            break
        sample = draw_sample(variables[undecided], *size)
        scores = sample.score_forward()
        has_all = len(undecided) == len(variables)
        kinds[undecided] = _classify_scores(sample, scores, effect_size, has_all)
        if (kinds == "early_targets").all():
            break
        undecided = undecided[scores.own < WEAK_SCORE]
    if "late_targets" in kinds:  # then that is the likelier cause for the others too
        kinds[kinds == "reactive_targets"] = "late_targets"
    return kinds, is_agent_early


def _find_agent_early(sample: StepSample) -> np.ndarray:
    """Return which targets are logged beside the observation that they were chosen from.

    Both layouts make a target depend on its row's observation. Given that observation, an aligned
    target depends on the previous one alone, and an early target on the following one alone. A
    layout applies to the whole log, so the mask is empty unless most variables agree.
    """
    unconditional = sample.score_forward()
    forward, _ = sample.score_conditionally()
    backward, _ = sample.score_conditionally(is_backward=True)
    is_early = (
        (unconditional.own > WEAK_SCORE)
        & (unconditional.following > unconditional.previous)
        & (forward.following > STRONG_SCORE)
        & (backward.following > (AGENT_BACKWARD_RATIO * backward.own).clip(min=STRONG_SCORE))
    )
    return is_early & (is_early.mean() > 0.5)


def _classify_scores(
    sample: StepSample, scores: LagScores, effect_size: float, has_all: bool
) -> np.ndarray:
    """`effect_size` is a typical variable's score from one intervention."""
    (previous, own, following), support = scores, sample.support
    is_absent = own < WEAK_SCORE
    has_power = (support > SUFFICIENT_SUPPORT) | (effect_size * np.sqrt(support) > SUFFICIENT_SCORE)
    has_support = support > np.clip(SUPPORT_PER_COMPONENT * sample.component_count, *SUPPORT_LIMITS)
    has_power |= has_all and is_absent.all() and has_support.any()
    is_early = (following > previous.clip(min=STRONG_SCORE)) & (own < EARLY_FRACTION * following)
    # A faint variable scores higher a step later, through its temporal children.
    is_early &= is_absent | has_all
    is_reactive = (previous > following.clip(min=STRONG_SCORE)) & (own < LATE_FRACTION * previous)
    is_late = is_reactive & is_absent & has_power
    if (is_reactive & ~is_late).any():
        # An agent's targets also score in the previous transition, whose last frame it reacts to.
        # Backward, though, they score in their own transition, which starts from that frame.
        backward = sample.score_backward()
        limit = np.maximum(LATE_BACKWARD_RATIO * backward.previous, LATE_FORWARD_RATIO * previous)
        is_late |= is_reactive & (backward.own < limit) & (backward.previous > STRONG_SCORE)
    if (is_undecided := is_reactive & ~is_late & has_support).any():
        # That frame explains all of a late target's own score, but not all of an agent's.
        conditional, is_testable = sample.score_conditionally()
        remaining = np.where(is_testable, conditional.own, np.inf)
        is_explained = np.median(remaining[is_reactive]) < CHANCE_SCORE
        is_late |= is_undecided & (remaining < WEAK_SCORE) & is_explained
    return np.select(
        [is_early, is_late, is_absent & has_power, is_reactive, is_absent],
        ["early_targets", "late_targets", "no_trace", "reactive_targets", "faint_trace"],
        "",
    )
