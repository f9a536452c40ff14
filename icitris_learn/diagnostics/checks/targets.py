"""Checks of the targets alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from icitris_learn.data import MAX_ROWS_FOR_STATISTICS
from icitris_learn.diagnostics.checks.findings import Finding, format_names, select_errors

MIN_STEPS = 500
MIN_CLASS_COUNT = 20


def targets_suffice(targets: ArrayLike) -> bool:
    """Whether (T, K) targets are enough to train on. A variable may be never targeted."""
    flags = np.asarray(targets, bool)
    return not select_errors(list(check_targets(flags, [str(i) for i in range(flags.shape[1])])))


def get_min_class_count(step_count: int) -> int:
    """Return how many transitions must have a target, and how many must lack it."""
    return round(MIN_CLASS_COUNT * max(1, step_count / MAX_ROWS_FOR_STATISTICS))


def check_targets(targets: np.ndarray, names: Sequence[str]) -> Iterator[Finding]:
    step_count = len(targets)
    if step_count < MIN_STEPS:
        cause = f"the data have {step_count:,} transitions"
        remedy = f"Training needs at least {MIN_STEPS}, and good results need 15,000 or more"
        yield Finding("error", "few_steps", (), cause, remedy)
        return
    if not targets.any():
        cause, remedy = "no step has an intervention", "Record with a policy that makes some"
        yield Finding("error", "no_interventions", tuple(names), cause, remedy)
        return
    min_count = get_min_class_count(step_count)
    groups: dict[bytes, dict[str, bool]] = defaultdict(dict)
    for name, column in zip(names, targets.T, strict=True):
        count = int(column.sum())
        if not count:
            cause = f"{name} is never intervened on, so it gets no latents or edges"
            yield Finding("warning", "never_targeted", (name,), cause, "Target it to identify it")
        elif min(count, step_count - count) < min_count:
            cause = f"{name} is intervened on in {count:,} of {step_count:,} steps"
            remedy = f"Record at least {min_count} steps with that target, and as many without"
            yield Finding("error", "few_interventions", (name,), cause, remedy)
        else:
            groups[np.packbits(column ^ column[0]).tobytes()][name] = column[0]
    yield from (_describe_inseparable(group) for group in groups.values() if len(group) > 1)


def _describe_inseparable(first_flags: dict[str, bool]) -> Finding:
    names, equal = tuple(first_flags), len(set(first_flags.values())) == 1
    relation = "equal" if equal else "opposite" if len(names) == 2 else "equal or opposite"
    return Finding(
        "error",
        "identical_targets" if equal else "complementary_targets",
        names,
        f"the targets of {format_names(names)} are always {relation}, so nothing tells them apart",
        "Intervene on them separately, with some steps that target none of them, or keep one "
        "target for them all",
    )
