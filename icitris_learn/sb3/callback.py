"""Training the representation from an agent's own rollouts."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecFrameStack

from icitris_envs.errors import InputError
from icitris_envs.recorders.recording import TargetFunction
from icitris_envs.store.files import PathLike
from icitris_learn.errors import DataError
from icitris_learn.online.background import split_cores
from icitris_learn.online.learner import OnlineLearner
from icitris_learn.sb3.checkpoint import read_revision, save_checkpoint
from icitris_learn.sb3.features import LatentFeatures
from icitris_learn.sb3.observations import FrameSelector, iterate_wrappers, require_unnormalized

COVERAGE_INTERVAL = 256  # in transitions, since an off-policy rollout is one step


class RepresentationCallback(BaseCallback):
    """Gives every step to `learner`, and logs its state under `icitris/`.

    A policy made with `policy_kwargs(learner, ...)` gets each new model at the start of a rollout,
    so that a rollout and its update always see the same features. While a background round runs,
    torch's threads are limited to the cores that the worker leaves.

    Args:
        learner: It may be new or already trained.
        targets: `targets(action, info)` for one environment's step; by default `info["targets"]`.
            A learner that infers its targets needs neither.
        checkpoint: A file for `save_checkpoint`, which runs between rollouts and at the end.
        checkpoint_interval: The minimum number of environment steps between checkpoints.
    """

    def __init__(
        self,
        learner: OnlineLearner,
        targets: TargetFunction | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_interval: int = 50_000,
    ) -> None:
        super().__init__()
        if not isinstance(learner, OnlineLearner):
            raise DataError(
                f"`learner` must be an OnlineLearner, not {type(learner).__name__}; a trained "
                "model needs no callback"
            )
        if not checkpoint_interval >= 1:
            raise DataError(f"checkpoint_interval must be at least 1, not {checkpoint_interval}")
        self.learner, self._target_function = learner, targets
        self.checkpoint, self.checkpoint_interval = checkpoint, checkpoint_interval

    def _on_training_start(self) -> None:
        learner, env = self.learner, self.training_env
        self._selector = FrameSelector(
            env.observation_space, learner.observation_shape, learner.key
        )
        require_unnormalized(env, self._selector.key)
        if self.checkpoint is not None:
            learner.file_revisions.require_replaceable(Path(self.checkpoint), read_revision)
        modules = self.model.policy.modules()
        self._extractors = [m for m in modules if isinstance(m, LatentFeatures) and m.follows]
        for extractor in self._extractors:
            extractor.has_callback = True
            if not extractor.model.is_blank and not learner.rounds:
                raise DataError(
                    "the agent's features come from a trained learner, but this one is new; "
                    "continue with that learner, from load_checkpoint or OnlineLearner.load"
                )
        # VecFrameStack pads an episode's first observations with zeros, which represent no state.
        stackers = [w for w in iterate_wrappers(env) if isinstance(w, VecFrameStack)]
        self._padded_count = sum(stacker.stacked_obs.n_stack - 1 for stacker in stackers)
        self._episode_lengths = np.zeros(env.num_envs, int)
        self._coverage_count, self._checkpoint_step = -COVERAGE_INTERVAL, self.num_timesteps
        self._thread_count, self._is_limited = torch.get_num_threads(), False

    def _on_rollout_start(self) -> None:
        model = self.learner.model  # read once, since a background round may replace it
        for extractor in self._extractors:
            extractor.model = model
        if self.num_timesteps - self._checkpoint_step >= self.checkpoint_interval:
            self._save_checkpoint()

    def _on_step(self) -> bool:
        selector, infos, dones = self._selector, self.locals["infos"], self.locals["dones"]
        before = np.asarray(selector.get_entry(self.model._last_obs))  # SB3 has no public name
        after = np.array(selector.get_entry(self.locals["new_obs"]))
        for index in np.flatnonzero(dones):
            after[index] = selector.get_entry(infos[index]["terminal_observation"])
        actions = np.asarray(self.locals.get("clipped_actions", self.locals["actions"]))
        steps = zip(actions, infos, strict=True)
        targets = np.array([self._get_targets(*step) for step in steps])
        is_complete = self._episode_lengths >= self._padded_count
        self._episode_lengths = np.where(dones, 0, self._episode_lengths + 1)
        before, after = (selector.move_channels_last(x[is_complete]) for x in (before, after))
        actions = actions.astype(self.training_env.action_space.dtype)
        self.learner.observe(before, after, targets[is_complete], actions[is_complete])
        self._limit_threads(self.learner.has_worker)
        return True

    def _on_rollout_end(self) -> None:
        learner, model = self.learner, self.learner.model
        if learner.seen - self._coverage_count >= COVERAGE_INTERVAL:
            self._coverage_count, self._coverage = learner.seen, learner.coverage()
        metrics: dict[str, float] = {
            "transitions": learner.seen,
            "rounds": learner.rounds,
            "instant_edges": int(model.instant_graph.sum()),
            "temporal_edges": int(model.temporal_graph.sum()),
        }
        if self._coverage:
            metrics["least_coverage"] = min(min(x, 1 - x) for x in self._coverage.values())
        for name, value in metrics.items():
            self.logger.record(f"icitris/{name}", value)

    def _on_training_end(self) -> None:
        self._limit_threads(False)
        self._save_checkpoint()

    def _limit_threads(self, is_limited: bool) -> None:
        """With more threads than free cores, each parallel operation waits for a time slice."""
        if is_limited != self._is_limited:
            self._is_limited, limit = is_limited, min(self._thread_count, split_cores()[0])
            torch.set_num_threads(limit if is_limited else self._thread_count)

    def _get_targets(self, action: Any, info: dict[str, Any]) -> Any:
        if self.learner.infers_targets:
            return ()
        if self._target_function is not None:
            return self._target_function(action, info)
        if "targets" not in info:
            raise InputError(
                'a step has no info["targets"]; wrap the environment in InjectInterventions, or '
                "give the callback targets=lambda action, info: ..., with a 0 or 1 per variable"
            )
        return info["targets"]

    def _save_checkpoint(self) -> None:
        if self.checkpoint is not None:
            save_checkpoint(self.checkpoint, self.model, self.learner)
            self._checkpoint_step = self.num_timesteps
