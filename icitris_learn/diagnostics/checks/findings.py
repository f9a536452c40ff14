"""The results of the checks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]
MAX_NAME_COUNT = 16


@dataclass(frozen=True)
class Finding:
    """One defect of the data.

    Attributes:
        severity: An error stops training; a warning or a note does not.
        kind: A fixed key, such as `late_targets`.
        names: The variables, or the sensors, that it concerns.
        cause: A description of the defect.
        remedy: What to do about it.
    """

    severity: Severity
    kind: str
    names: tuple[str, ...]
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}"


@dataclass(frozen=True)
class CheckResult:
    """The findings on one dataset, and what it holds."""

    findings: tuple[Finding, ...]
    transitions: int
    observation_shape: tuple[int, ...]
    observation_names: tuple[str, ...]
    interventions: dict[str, int]

    @property
    def ok(self) -> bool:
        """Whether no check found an error. The checks cannot prove that the assumptions hold."""
        return not select_errors(self.findings)

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


def select_errors(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def format_names(names: Sequence[str]) -> str:
    """Return `a, b and c`, truncated to `MAX_NAME_COUNT` names."""
    if len(names) > MAX_NAME_COUNT:
        names = [*names[: MAX_NAME_COUNT - 1], f"{len(names) - MAX_NAME_COUNT + 1:,} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
