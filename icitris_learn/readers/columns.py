"""The role of each column of a table, as far as its name determines it."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from icitris_learn.errors import DataError
from icitris_learn.limits import MAX_SENSORS, require_supported_counts
from icitris_learn.readers.options import FileOptions

logger = logging.getLogger(__name__)

TARGET, TRUTH, ACTION, SENSOR = "target", "ground truth", "action", "sensor"
EPISODE, END, START = "episode label", "episode end", "episode start"
CLOCK, IGNORED, UNDECIDED = "clock or index", "ignored", "undecided"
UNNAMED = "Unnamed: "
ROLE_REMEDY = "If the column has another meaning, use --episode-column, --sensors or --ignore"
# These match a name in lower case, without separators and without a namespace such as `info/`.
MARKER_PATTERNS = {
    EPISODE: "(current|n|i)?(ep|epi|episode|trial|traj|trajectory|rollout|run|seq|sequence|session"
    "|experiment|recording|game|demo)s?(ids?|idx|index|indices|no|nr|num|number|count|counter|name"
    "|label|key|uuid|code)?|env(id|idx|index)",
    END: "((is|next|ep|episode)?(done|terminal|terminated|termination|truncated|truncation|timeout)"
    "s?|islast|(is)?laststep|(ep|episode|trial|game)(ends?|over)|endof(episode|trial))(flag)?",
    START: "(isfirst|(is)?firststep|(ep|episode|trial)starts?|(new|startof)(episode|trial))(flag)?",
}
NAMESPACE_PATTERN = r"^(meta(data)?|infos?|env|step|rollout|timelimit)[./]"


def normalize_name(name: str) -> str:
    """Return a name of the same length for comparisons, in which `Do Red` equals `do_red`."""
    return name.lower().replace(" ", "_").replace("-", "_").replace(".", "_")


def remove_prefix(name: str, prefix: str) -> str:
    """Return what follows `prefix` in `name`, or "" if `name` does not begin with it."""
    has_prefix = normalize_name(name).startswith(normalize_name(prefix))
    return name[len(prefix) :].strip() if has_prefix else ""


def split_words(name: str) -> str:
    """Return the lower-case words of `name` without its unit: `sim time` for `simTime (s)`."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", re.split(r"[(\[]", name)[0])
    return " ".join(words).lower()


def match_marker(name: str) -> str | None:
    """Return `EPISODE`, `END` or `START` if `name` is a usual spelling of one."""
    key = re.sub(r"[\W_]", "", re.sub(NAMESPACE_PATTERN, "", name.lower()))
    return next((role for role, regex in MARKER_PATTERNS.items() if re.fullmatch(regex, key)), None)


def match_prefix(name: str, options: FileOptions) -> str | None:
    """Return the role of the longest prefix of `name`."""
    roles = {"action_": ACTION, options.truth_prefix: TRUTH, options.target_prefix: TARGET}
    prefix = max((prefix for prefix in roles if remove_prefix(name, prefix)), key=len, default="")
    return roles.get(prefix, ACTION if name.lower() in ("action", "actions") else None)


def score_header(row: Sequence[object], options: FileOptions) -> tuple[int, ...]:
    """Return the counts of target, action and all cells, or zeros if `row` cannot be a header."""
    texts = {cell.strip() for cell in row if isinstance(cell, str) and not re.match(r"-?\d", cell)}
    roles = [match_prefix(text, options) for text in texts if text]
    counts = roles.count(TARGET), roles.count(ACTION)
    return *counts, len(roles) * any(counts)


def name_columns(header: Sequence[object], options: FileOptions) -> list[str]:
    """Return a unique name for each column, after checking the limits that a header can show."""
    names = [" ".join(str("" if cell is None else cell).split()) for cell in header]
    if not any(score_header(names, options)):
        raise DataError(
            "found no header with a target column. Name each such column "
            f"{options.target_prefix}NAME, or give their prefix with --target-prefix"
        )
    excluded = {normalize_name(name) for name in (*options.ignore, *options.sensors)}
    roles = Counter(
        match_prefix(n, options) for n in names if n and normalize_name(n) not in excluded
    )
    require_supported_counts(variables=roles[TARGET])
    if not options.sensors and roles[None] > MAX_SENSORS + 16:  # some may be clocks or labels
        raise DataError(f"it exceeds the limit of {MAX_SENSORS:,} sensors; select with --sensors")
    counts = Counter(names)
    for index, name in enumerate(names):
        if name and counts[name] > 1:
            if normalize_name(name) not in map(normalize_name, options.ignore):
                raise DataError(f"{counts[name]} columns are named {name!r}; rename or remove one")
            names[index] += " " * index
        elif not name.isprintable():
            raise DataError(f"the column {name!r} lacks a printable name; rename it")
    return [
        name or UNNAMED + str(index) + " " * (UNNAMED + str(index) in counts)
        for index, name in enumerate(names)
    ]


def find_columns(names: Sequence[str], name: str) -> list[str]:
    """Return the columns that an option's `name` refers to."""
    key = normalize_name(name)
    matches = [column for column in names if column.strip() == name]
    if matches := matches or [c for c in names if normalize_name(c.strip()) == key]:
        return matches
    raise DataError(f"there is no column {name!r}; choose from {', '.join(names):.300}")


def assign_roles(names: Sequence[str], options: FileOptions, has_sensors: bool) -> dict[str, str]:
    """Return each column's role. The values must still confirm or determine some of them."""
    roles = {}
    for name in names:
        marker = match_marker(name)
        is_overridden = marker == EPISODE and options.episode_column is not None
        roles[name] = match_prefix(name, options) or (not is_overridden and marker) or UNDECIDED
    roles |= {column: IGNORED for name in options.ignore for column in find_columns(names, name)}
    if options.episode_column is not None:
        roles[find_columns(names, options.episode_column)[0]] = EPISODE
    if TARGET in roles.values() and not options.actions:
        roles |= {name: UNDECIDED for name, role in roles.items() if role == ACTION}
    if TARGET not in roles.values() and ACTION not in roles.values():
        raise DataError("no target column is left; take one out of --ignore")
    variables = [remove_prefix(n, options.target_prefix) for n in names if roles[n] == TARGET]
    truth = {n: remove_prefix(n, options.truth_prefix) for n in names if roles[n] == TRUTH}
    matched = [n for n in truth if any(remove_prefix(f"{truth[n]}__", f"{v}_") for v in variables)]
    for name in (find_columns(names, sensor)[0] for sensor in options.sensors):
        if name in matched or roles[name] == IGNORED or name == options.episode_column:
            raise DataError(f"{name!r} has another role; take it out of --sensors")
        roles[name] = SENSOR
    # Other `true_` columns may be variables that are never targeted, or sensors: `true_airspeed`.
    spellings = tuple(name[: len(options.truth_prefix)] for name in matched)
    for name in truth:
        if roles[name] == TRUTH and name not in matched and variables and has_sensors:
            if not (name.startswith(spellings) or options.sensors):
                raise DataError(
                    f"{name!r} is the ground truth of no target column. If it is a sensor, list it "
                    "in --sensors or change --truth-prefix; otherwise list it in --ignore"
                )
            logger.warning("%r is read as ground truth; --sensors can make it a sensor", name)
    return roles
