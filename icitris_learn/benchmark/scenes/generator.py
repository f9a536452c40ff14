"""Sample a scene: a random temporal causal model whose state is passed to a renderer.

Shapes use N for rows, K for targeted variables and F for factor columns. In every graph, `[i, j]`
is true when variable i causes variable j.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import ndtr

from icitris_learn.errors import DataError

MAX_INSTANT_PARENTS = 2
MECHANISM_NOISE_STD = 0.3


@dataclass(frozen=True)
class Variable:
    """A causal variable.

    Attributes:
        name: The keyword under which the renderer receives the value.
        kind: A `continuous` value is in [-1, 1], an `angle` in [-pi, pi), and a `categorical`
            value is a class index.
        size: The dimension of a continuous variable, or the class count of a categorical one.
        targeted: If false, the variable is a distractor: it has no target column, no edge to
            another variable and no score.
    """

    name: str
    kind: Literal["continuous", "angle", "categorical"] = "continuous"
    size: int = 1
    targeted: bool = True

    @property
    def dimension(self) -> int:
        return self.size if self.kind == "continuous" else 1


@dataclass(frozen=True)
class Scene:
    """Causal variables, and the function that maps their values to one observation.

    Attributes:
        variables: At least two must be targeted.
        render: Takes one keyword argument per variable: a scalar, or a list if `dimension` > 1.
        noise_std: Of the Gaussian noise added to each observation, in the observation's units.
        mechanism: Replaces `apply_mechanism`, and has its signature.
        select_targets: Replaces the discs. From (N, 2) actions, and each variable's previous
            (N, dimension) values as keywords, to (N, variables) targets.
    """

    variables: tuple[Variable, ...]
    render: Callable[..., np.ndarray]
    noise_std: float = 0.0
    mechanism: Callable[..., np.ndarray] | None = None
    select_targets: Callable[..., np.ndarray] | None = None

    def __post_init__(self) -> None:
        if (count := sum(variable.targeted for variable in self.variables)) < 2:
            raise DataError(f"a scene requires at least 2 targeted variables; got {count}")


@dataclass(frozen=True)
class SceneDataset:
    """Training data (the first five fields), and the ground truth of the targeted variables.

    Attributes:
        observations: (N, ...) in order of time.
        targets: (N, K) bool. Row t holds the interventions that produced observation t.
        actions: (N, 2) points in [-1, 1]^2. A point inside a variable's disc targets that variable.
        episodes: (N,) episode indices.
        variable_names: K names.
        true_factors: (N, F) the values, sine and cosine, or one-hot vector of each variable.
        test_observations: Rendered from independently sampled variables.
        test_factors: The factors of `test_observations`.
        factor_assignment: (F,) the index of the variable that each factor column describes.
        instant_graph: (K, K) bool.
        temporal_graph: (K, K) bool.
    """

    observations: np.ndarray
    targets: np.ndarray
    actions: np.ndarray
    episodes: np.ndarray
    variable_names: tuple[str, ...]
    true_factors: np.ndarray
    test_observations: np.ndarray
    test_factors: np.ndarray
    factor_assignment: np.ndarray
    instant_graph: np.ndarray
    temporal_graph: np.ndarray


def sample_dataset(
    scene: Scene,
    seed: int = 0,
    frame_count: int = 60_000,
    test_count: int = 6_000,
    episode_length: int = 200,
) -> SceneDataset:
    """Sample the graphs, mechanisms and trajectories that `seed` determines, and render them."""
    rng = np.random.default_rng(seed)
    variables, episode_count = scene.variables, math.ceil(frame_count / episode_length)
    targeted = np.flatnonzero([variable.targeted for variable in variables])
    actions, target_mask = sample_actions(len(targeted), episode_count, episode_length, rng)
    targets = np.zeros((episode_count, episode_length, len(variables)), bool)
    targets[:, 1:, targeted] = target_mask[:, 1:]
    instant_graph, temporal_graph = sample_graphs(variables, rng)
    states = sample_states(scene, instant_graph, temporal_graph, actions, targets, rng)
    states = [state[:frame_count] for state in states]
    test_states = [sample_intervention(variable, rng, test_count) for variable in variables]
    factors, test_factors = (
        [convert_to_factors(variables[index], split[index]) for index in targeted]
        for split in (states, test_states)
    )
    return SceneDataset(
        observations=render_states(scene, states, rng),
        targets=targets.reshape(-1, len(variables))[:frame_count, targeted],
        actions=actions.reshape(-1, 2)[:frame_count],
        episodes=np.arange(frame_count) // episode_length,
        variable_names=tuple(variables[index].name for index in targeted),
        true_factors=np.hstack(factors),
        test_observations=render_states(scene, test_states, rng),
        test_factors=np.hstack(test_factors),
        factor_assignment=np.repeat(np.arange(len(targeted)), [f.shape[1] for f in factors]),
        instant_graph=instant_graph[np.ix_(targeted, targeted)],
        temporal_graph=temporal_graph[np.ix_(targeted, targeted)],
    )


def sample_actions(
    target_count: int, episode_count: int, step_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return uniform actions (episodes, steps, 2), and which of K disjoint discs holds each."""
    angles = 2 * np.pi * (rng.permutation(target_count) / target_count + rng.random())
    centers = 0.68 * np.stack([np.cos(angles), np.sin(angles)], 1)
    radius = min(0.32, 0.68 * np.sin(np.pi / target_count))
    actions = rng.uniform(-1, 1, (episode_count, step_count, 2)).astype(np.float32)
    return actions, np.linalg.norm(actions[:, :, None] - centers, axis=-1) < radius


def sample_graphs(
    variables: Sequence[Variable], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a non-empty acyclic instantaneous graph, and a temporal graph with all self-edges."""
    count = len(variables)
    targeted = np.array([variable.targeted for variable in variables])
    allowed = np.outer(targeted, targeted) & ~np.eye(count, dtype=bool)
    rank = rng.permutation(count)
    instant = np.zeros((count, count), bool)
    while not 0 < instant.sum() <= count or instant.sum(0).max() > MAX_INSTANT_PARENTS:
        instant = allowed & (rank[:, None] < rank) & (rng.random((count, count)) < 1.8 / count)
    temporal = allowed & ~instant & (rng.random((count, count)) < 0.5 / count)
    return instant, temporal | np.eye(count, dtype=bool)


def sample_states(
    scene: Scene,
    instant_graph: np.ndarray,
    temporal_graph: np.ndarray,
    actions: np.ndarray,
    targets: np.ndarray,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Roll out `targets` (episodes, steps, variables); return (N, dimension) for each variable.

    If the scene has `select_targets`, `targets` is overwritten with its results on the `actions`.
    """
    variables, mechanism = scene.variables, scene.mechanism or apply_mechanism
    episode_count, step_count, count = targets.shape
    weights = rng.uniform(0.35, 0.5, (2, count, count))
    weights *= rng.choice([-1, 1], (2, count, count))
    weights *= np.stack([instant_graph, temporal_graph & ~np.eye(count, dtype=bool)])
    weights /= np.sqrt(np.maximum((weights != 0).sum((0, 1)), 1))
    self_weights = rng.uniform(0.55, 0.8, (count,))
    is_ancestor = np.linalg.matrix_power(instant_graph + np.eye(count), count).astype(bool)
    causal_order = np.argsort(is_ancestor.sum(0))
    history = [[sample_intervention(variable, rng, episode_count) for variable in variables]]
    for step in range(1, step_count):
        previous, current = history[-1], list(history[-1])
        if scene.select_targets:
            pairs = zip(variables, previous, strict=True)
            values = {each.name: convert_to_values(each, state) for each, state in pairs}
            targets[:, step] = scene.select_targets(actions[:, step], **values)
        for child in causal_order:
            parent_input = np.sum(
                [
                    weights[0, parent, child] * compute_influence(variable, current[parent])
                    + weights[1, parent, child] * compute_influence(variable, previous[parent])
                    for parent, variable in enumerate(variables)
                ],
                axis=0,
            )
            observational = mechanism(
                variables[child], previous[child], parent_input, self_weights[child], rng
            )
            intervened = sample_intervention(variables[child], rng, episode_count)
            current[child] = np.where(targets[:, step, child, None], intervened, observational)
        history.append(current)
    return [
        np.stack(steps, 1).reshape(episode_count * step_count, -1)
        for steps in zip(*history, strict=True)
    ]


def sample_intervention(variable: Variable, rng: np.random.Generator, count: int) -> np.ndarray:
    """Return (count, dimension) states that are independent of all other variables."""
    if variable.kind == "categorical":
        return rng.integers(variable.size, size=(count, 1)).astype(float)
    if variable.kind == "angle":
        return rng.uniform(-np.pi, np.pi, (count, 1))
    return rng.normal(size=(count, variable.size))


def compute_influence(variable: Variable, state: np.ndarray) -> np.ndarray:
    """Return the (N, 1) signal in [-1, 1] through which `variable` affects its children."""
    if variable.kind == "categorical":
        return 2 * state / (variable.size - 1) - 1
    if variable.kind == "angle":
        return np.sin(state)
    return np.tanh(1.3 * state.sum(1, keepdims=True) / np.sqrt(variable.size))


def apply_mechanism(
    variable: Variable,
    previous: np.ndarray,
    parent_input: np.ndarray,
    self_weight: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Sample the next state without intervention, given the weighted influence of the parents."""
    if variable.kind == "categorical":
        classes = np.arange(variable.size)
        logits = 3.0 * (classes == previous)
        logits += 3.5 * parent_input * compute_influence(variable, classes)
        return (logits + rng.gumbel(size=logits.shape)).argmax(1)[:, None].astype(float)
    noise = MECHANISM_NOISE_STD * rng.normal(size=previous.shape)
    if variable.kind == "angle":
        return (previous + parent_input + noise + np.pi) % (2 * np.pi) - np.pi
    return self_weight * previous + parent_input / np.sqrt(variable.size) + noise


def convert_to_values(variable: Variable, state: np.ndarray) -> np.ndarray:
    """Return the (N, dimension) values that a renderer receives."""
    if variable.kind == "categorical":
        return state.astype(int)
    return 2 * ndtr(state) - 1 if variable.kind == "continuous" else state


def convert_to_factors(variable: Variable, state: np.ndarray) -> np.ndarray:
    """Return the regression targets of a variable: values, sine and cosine, or a one-hot vector."""
    values = convert_to_values(variable, state)
    if variable.kind == "categorical":
        return np.eye(variable.size)[values[:, 0]]
    return np.hstack([np.sin(values), np.cos(values)]) if variable.kind == "angle" else values


def render_states(
    scene: Scene, states: Sequence[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Return the (N, ...) observations of `states`, with the scene's noise."""
    columns = {}
    for variable, state in zip(scene.variables, states, strict=True):
        values = convert_to_values(variable, state)
        columns[variable.name] = (values[:, 0] if variable.dimension == 1 else values).tolist()
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    example = scene.render(**rows[0])
    observations = np.empty((len(rows), *example.shape), example.dtype)
    for index, row in enumerate(rows):
        observation = scene.render(**row)
        if scene.noise_std:
            noise = scene.noise_std * rng.standard_normal(observation.shape, np.float32)
            observation = observation + noise
            if observations.dtype == np.uint8:
                observation = observation.round().clip(0, 255)
        observations[index] = observation
    return observations
