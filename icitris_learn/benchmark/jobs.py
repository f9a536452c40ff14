"""One job of a grid: it creates a dataset, and trains and scores each method on it."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from icitris_envs.store.files import read_json, write_json

RECORD_DIRECTORY = "cells"

type Record = dict[str, Any]
type MethodRunner = Callable[[str], Record]


@dataclass(frozen=True)
class GridOptions:
    """The options that all runs in one output directory have in common."""

    frames: int
    effort: float
    threads: int


@dataclass(frozen=True)
class Job(ABC):
    """`seed` determines the causal model, the trajectory and the training."""

    output_directory: Path
    setting: str
    seed: int
    methods: tuple[str, ...]
    options: GridOptions

    @abstractmethod
    def open_runner(self) -> AbstractContextManager[MethodRunner]:
        """Create the dataset, and yield a function that trains and scores one method on it."""

    def __call__(self) -> None:
        torch.set_num_threads(self.options.threads)
        with self.open_runner() as run_method:
            for method in self.list_pending_methods():
                try:
                    self._save_record(method, run_method(method))
                except Exception as error:  # one failed run must not end the grid
                    traceback.print_exc()
                    self.save_failure(method, error)

    def list_pending_methods(self) -> list[str]:
        """Return the methods whose record is missing or holds an error."""
        paths = {method: self._get_record_path(method) for method in self.methods}
        return [m for m, path in paths.items() if not path.exists() or "error" in read_json(path)]

    def save_failure(self, method: str, error: BaseException) -> None:
        self._save_record(method, {"error": f"{type(error).__name__}: {error}"})

    def _save_record(self, method: str, result: Record) -> None:
        key = {"setting": self.setting, "method": method, "seed": self.seed}
        write_json(self._get_record_path(method), key | result)

    def _get_record_path(self, method: str) -> Path:
        name = f"{self.setting}.{method}.{self.seed}.json"
        return self.output_directory / RECORD_DIRECTORY / name
