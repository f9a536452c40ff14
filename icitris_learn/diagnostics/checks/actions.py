"""The checks of data that have actions in place of targets."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from icitris_learn.data import TransitionDataset
from icitris_learn.diagnostics.checks.findings import CheckResult, Finding, format_names
from icitris_learn.diagnostics.checks.observations import check_observations
from icitris_learn.diagnostics.checks.targets import check_targets
from icitris_learn.limits import (
    MAX_ACTION_VALUES,
    require_supported_counts,
    require_supported_observation,
)

MIN_TRANSITION_COUNT = 2000


def run_action_checks(dataset: TransitionDataset) -> CheckResult:
    """Check what must hold before targets can be inferred.

    Raises:
        DataError: The data exceed the learner's limits.
    """
    require_supported_counts(dataset.frame_count)
    require_supported_observation(dataset.observation_shape, dataset.observation_dtype)
    findings, count = list(_find_action_defects(dataset)), len(dataset.targets)
    if count:
        findings += check_observations(dataset)
    shape, names = dataset.observation_shape, dataset.observation_names
    return CheckResult(tuple(findings), count, shape, names, {})


def _find_action_defects(dataset: TransitionDataset) -> Iterator[Finding]:
    actions, count = dataset.actions, len(dataset.targets)
    if count < MIN_TRANSITION_COUNT:
        remedy = (
            f"Inferring targets from actions needs at least {MIN_TRANSITION_COUNT:,}, and good "
            "results need 30,000 or more"
        )
        yield Finding("error", "few_steps", (), f"the data have {count:,} transitions", remedy)
    elif actions is None:
        cause = f"an action has more than {MAX_ACTION_VALUES} values, and there are no targets"
        yield Finding("error", "large_actions", (), cause, "Record a compact form of the action")
    elif not np.isfinite(actions).all():
        row = np.argwhere(~np.isfinite(actions))[0, 0]
        cause = f"the action of transition {row + 1:,} is missing, NaN or infinite"
        yield Finding("error", "missing_actions", (), cause, "Fill it in, or remove that step")
    elif (actions == actions[0]).all():
        cause = "the action never changes, and there are no targets"
        yield Finding("error", "constant_actions", (), cause, "Record with a policy that explores")


def check_inferred_targets(result: CheckResult, dataset: TransitionDataset) -> CheckResult:
    """Return `result` with the findings on the inferred targets of `dataset`, and their counts."""
    targeted, names = dataset.targeted, dataset.variable_names
    inferred_names = tuple(names[index] for index in targeted)
    if not inferred_names:
        cause = (
            "no action was found to intervene: under none does a part of the observation become "
            "independent of the previous one. A force that only nudges the state is no intervention"
        )
        remedy = (
            "Check that row t holds the action that produced observation t. If it does, add "
            "interventions with icitris_envs.InjectInterventions, or record more steps"
        )
        findings = [Finding("error", "no_interventions", (), cause, remedy)]
    else:
        findings = list(check_targets(dataset.targets[:, targeted], inferred_names))
    if inferred_names and (missing := tuple(name for name in names if name not in inferred_names)):
        cause = (
            f"variable_count is {len(names)}, but the actions separate {len(inferred_names)}, so "
            f"{format_names(missing)} stay empty. Variables that are always hit together share a "
            "block, and one that is never hit has none"
        )
        remedy = "Record actions that hit each variable without the others"
        findings.append(Finding("warning", "inseparable_variables", missing, cause, remedy))
    counts = dict(zip(names, dataset.targets.sum(0).tolist(), strict=True))
    return replace(result, findings=(*result.findings, *findings), interventions=counts)
