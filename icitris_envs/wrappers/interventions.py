"""Injecting interventions into any simulator, while the agent keeps its own actions."""

from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike, NDArray

from icitris_envs.errors import InputError
from icitris_envs.policies import IndependentTargets

_SPAWN_KEY = 0x171EC7

Setter = Callable[[Any, np.random.Generator], object]
VectorSetter = Callable[[Any, np.random.Generator, NDArray[np.bool_]], object]


class _Injector:
    """The validated arguments and the random state of both wrappers."""

    def __init__(
        self, setters: Mapping[str, Callable[..., object]], observe: Any, rate: ArrayLike
    ) -> None:
        if not (isinstance(setters, Mapping) and setters and all(map(callable, setters.values()))):
            raise InputError(f"`setters` must map variable names to functions, not {setters!r}")
        if not callable(observe):
            raise InputError(f"`observe` must be a function of the environment, not {observe!r}")
        self.variable_names, self.setters = tuple(map(str, setters)), tuple(setters.values())
        self._observe, self._rate = observe, rate
        self.seed(None)

    def seed(self, seed: Any) -> None:
        """Seed streams that are independent of the environment's, which gets the same `seed`."""
        sequence = np.random.SeedSequence(seed, spawn_key=[_SPAWN_KEY])
        self.policy = IndependentTargets(len(self.setters), self._rate, sequence)
        self.rng = np.random.default_rng(sequence)

    def get_observation(self, env: Any, space: spaces.Space) -> Any:
        observation = self._observe(env)
        if space.shape is None:
            return observation
        if observation is None or np.shape(observation) != space.shape:
            actual = None if observation is None else f"shape {np.shape(observation)}"
            raise InputError(
                f"`observe` returned {actual}, but observations have shape {space.shape}; return "
                "those, or describe the new ones with `observation_space`"
            )
        array = np.array(observation)  # a copy, since it may be the state that a setter modifies
        is_float = array.dtype.kind == np.dtype(space.dtype).kind == "f"
        return array.astype(space.dtype, copy=False) if is_float else array[()]


class InjectInterventions(gymnasium.Wrapper, RecordConstructorArgs):
    """After each step of any environment, redraws random variables and reports them as targets.

    The actions stay the agent's. `info["targets"]` holds the interventions, and `reset(seed=...)`
    seeds them. The reward, the episode flags and the rest of `info` precede them.

    Args:
        env: The environment, which `setters` and `observe` receive.
        setters: For each variable's name, a function `setter(env, rng)` that gives the variable a
            value from a fixed distribution. They run in this order.
        observe: `observe(env)` returns the observation of the current state. It produces every
            observation, so that those after an intervention cannot differ from the others.
        rate: Each variable's probability of an intervention in a step; one number, or K.
        observation_space: Of `observe`, if it is not the environment's.
    """

    system = None  # the ground truth of an environment below does not reflect the interventions

    def __init__(
        self,
        env: gymnasium.Env,
        setters: Mapping[str, Setter],
        observe: Callable[[Any], Any],
        rate: ArrayLike = 0.1,
        observation_space: spaces.Space | None = None,
    ) -> None:
        if isinstance(env, VectorEnv):
            raise InputError(
                "for a vector environment, wrap each sub-environment, or use "
                "VectorInjectInterventions"
            )
        RecordConstructorArgs.__init__(
            self,
            setters=setters,
            observe=observe,
            rate=rate,
            observation_space=observation_space,
            _disable_deepcopy=True,
        )
        gymnasium.Wrapper.__init__(self, env)
        self._injector = _Injector(setters, observe, rate)
        self.variable_names = self._injector.variable_names
        if observation_space is not None:
            self.observation_space = observation_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._injector.seed(seed)
        observation = self._injector.get_observation(self.env, self.observation_space)
        return observation, info | {"targets": np.zeros(len(self.variable_names), bool)}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        _, reward, terminated, truncated, info = self.env.step(action)
        injector = self._injector
        targets = injector.policy.sample().astype(bool)
        for index in np.flatnonzero(targets):
            injector.setters[index](self.env, injector.rng)
        observation = injector.get_observation(self.env, self.observation_space)
        return observation, reward, terminated, truncated, info | {"targets": targets}


class VectorInjectInterventions(VectorWrapper):
    """`InjectInterventions` for a vector environment that keeps its states in batches.

    `setter(envs, rng, mask)` redraws its variable where the (num_envs,) `mask` is true, and
    `observe(envs)` returns the batch. `observation_space` is that of one sub-environment. No
    intervention follows an autoreset.
    """

    system = None

    def __init__(
        self,
        env: VectorEnv,
        setters: Mapping[str, VectorSetter],
        observe: Callable[[Any], Any],
        rate: ArrayLike = 0.1,
        observation_space: spaces.Space | None = None,
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise InputError("env is not a Gymnasium vector environment; use InjectInterventions")
        super().__init__(env)
        self._injector = _Injector(setters, observe, rate)
        self.variable_names = self._injector.variable_names
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._has_ended = np.zeros(self.num_envs, bool)
        if observation_space is not None:
            if self._mode == AutoresetMode.SAME_STEP:
                raise InputError(
                    "under same-step autoreset, `observe` cannot see the last state of an episode; "
                    "leave out `observation_space`, or use another autoreset mode"
                )
            self.single_observation_space = observation_space
            self.observation_space = batch_space(observation_space, self.num_envs)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        # Read first, because Gymnasium removes the mask from `options`.
        mask = np.full(self.num_envs, (options or {}).get("reset_mask", True), bool)
        _, info = self.env.reset(seed=seed, options=options)
        self._has_ended &= ~mask
        if seeds := [int(value) for value in np.ravel(seed) if value is not None]:
            self._injector.seed(seeds)
        targets = np.zeros((self.num_envs, len(self.variable_names)), bool)
        observations = self._injector.get_observation(self.env, self.observation_space)
        return observations, info | {"targets": targets, "_targets": mask}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        _, rewards, terminated, truncated, info = self.env.step(actions)
        injector = self._injector
        had_ended, self._has_ended = self._has_ended, np.logical_or(terminated, truncated)
        targets = injector.policy.sample(self.num_envs).astype(bool)
        if self._mode == AutoresetMode.NEXT_STEP:
            targets[had_ended] = False
        elif self._mode == AutoresetMode.SAME_STEP:
            targets[self._has_ended] = False
        for setter, mask in zip(injector.setters, targets.T.copy(), strict=True):
            if mask.any():
                setter(self.env, injector.rng, mask)
        observations = injector.get_observation(self.env, self.observation_space)
        added: dict[str, Any] = {"targets": targets, "_targets": np.ones(self.num_envs, bool)}
        if "final_info" in info:
            final = {"targets": np.zeros_like(targets), "_targets": self._has_ended.copy()}
            added["final_info"] = info["final_info"] | final
        return observations, rewards, terminated, truncated, info | added
