"""Background rounds: a thread schedules them, and a worker process trains."""

import atexit
import gc
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import cache

import torch

from icitris_learn.nn.neural_encoder import NeuralEncoder
from icitris_learn.nn.transforms import Affine
from icitris_learn.online.rounds import Round, RoundResult
from icitris_learn.training.worker import exchange_messages, start_worker

logger = logging.getLogger(__name__)

NICENESS = 5  # the agent has priority where the two share a core


@cache
def import_model_loading() -> None:
    """Trigger the imports of torch's meta device, on which a received model is validated.

    They create enough objects for a full garbage collection, which would pause the agent's thread.
    """
    with torch.device("meta"):
        NeuralEncoder([8, 8], 1, 1), Affine(1, 1)
    gc.collect()


def split_cores() -> tuple[int, int]:
    """Return the thread counts of the agent and of the worker, while a round runs."""
    core_count = os.process_cpu_count() or 1
    return core_count - core_count // 2, max(1, core_count // 2)


class BackgroundRunner:
    """Runs one task at a time in a thread. Of the tasks that wait, only the latest is kept.

    Attributes:
        process: The worker, while a round runs.
    """

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self._condition = threading.Condition()
        self._pending: Callable[[], None] | None = None
        self._is_running = self._is_cancelled = False
        self._error: Exception | None = None

    def submit(self, task: Callable[[], None]) -> None:
        with self._condition:
            self._pending = task
            if not self._is_running:
                threading.Thread(target=self._run_tasks, name="icitris-round", daemon=True).start()
                self._is_running, self._is_cancelled = True, False
                atexit.register(self.cancel)

    def wait(self) -> Exception | None:
        """Block until no task is left. Return the last error of a task, once."""
        with self._condition:
            self._condition.wait_for(lambda: not self._is_running)
            error, self._error = self._error, None
        return error

    def cancel(self) -> None:
        """Discard the running round and the pending task, and block until the worker has ended."""
        with self._condition:
            self._pending, self._is_cancelled = None, True
            if self.process is not None:
                self.process.kill()
        self.wait()

    def run_round(self, inputs: Round) -> RoundResult:
        """Return `inputs.run()` from a new worker, or raise its error. A task calls this."""
        _, thread_count = split_cores()
        with self._condition:
            if self._is_cancelled:
                raise CancelledError
            self.process = process = start_worker(thread_count)
        try:
            if sys.platform != "win32":
                with suppress(OSError):  # this process may have a lower priority already
                    os.setpriority(os.PRIO_PROCESS, process.pid, NICENESS)
            return exchange_messages(process, [(Round.run, [inputs])])
        except ChildProcessError:
            if self._is_cancelled:
                raise CancelledError from None
            raise ChildProcessError(
                f"the worker process {process.pid} died with exit status {process.returncode}; a "
                "negative one is a signal, and -9 often means too little memory"
            ) from None
        finally:
            with process:  # closes the pipes, and waits
                process.kill()
            self.process = None

    def _run_tasks(self) -> None:
        while task := self._pop_task():
            try:
                task()
            except CancelledError:
                pass
            except Exception as error:
                logger.error(
                    "the background round failed; the model and all transitions are kept: %s",
                    error,
                    exc_info=not isinstance(error, ChildProcessError),
                )
                self._error = error

    def _pop_task(self) -> Callable[[], None] | None:
        with self._condition:
            task, self._pending = self._pending, None
            if task is None:
                atexit.unregister(self.cancel)
                self._is_running = False
                self._condition.notify_all()
            return task
