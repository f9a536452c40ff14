"""All checks in order, and the rejection of data that fail them."""

import logging

from icitris_learn.data import TransitionDataset
from icitris_learn.diagnostics.checks.effects import check_effects
from icitris_learn.diagnostics.checks.findings import CheckResult, select_errors
from icitris_learn.diagnostics.checks.observations import check_observations
from icitris_learn.diagnostics.checks.targets import check_targets
from icitris_learn.errors import DataError
from icitris_learn.limits import require_supported_counts, require_supported_observation
from icitris_learn.outliers import drop_outliers

logger = logging.getLogger(__name__)

STATISTICAL_KINDS = {
    "early_targets",
    "late_targets",
    "no_trace",
    "imperfect_targets",
    "sentinel_values",
}


def run_checks(
    data: TransitionDataset, unstacked: TransitionDataset | None = None, stack: int = 1
) -> CheckResult:
    """Check `data`, which may join `stack` frames of `unstacked` into each observation.

    Raises:
        DataError: The data exceed the learner's limits.
    """
    require_supported_counts(data.frame_count, len(data.variable_names))
    require_supported_observation(data.observation_shape, data.observation_dtype)
    findings = list(check_targets(data.targets, data.variable_names))
    # A stack shows each intervention in several steps, which would blur its timing.
    frames = unstacked or data
    if len(data.targets):
        findings += check_observations(frames)
    if not select_errors(findings):
        findings += check_effects(drop_outliers(frames), stack)
    return CheckResult(
        tuple(findings),
        len(data.targets),
        data.observation_shape,
        data.observation_names,
        dict(zip(data.variable_names, data.targets.sum(0).tolist(), strict=True)),
    )


def require_trainable(result: CheckResult, force: bool = False) -> None:
    """Raise the errors and log the rest. `force` waives the errors that rest on statistics."""
    errors = [
        e for e in select_errors(result.findings) if not (force and e.kind in STATISTICAL_KINDS)
    ]
    if errors:
        raise DataError("\n".join(map(str, errors)))
    for finding in result.findings:
        logger.warning("%s: %s", finding.severity, finding)
