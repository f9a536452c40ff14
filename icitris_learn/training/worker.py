"""A function call in a second process, since two training loops in threads contend for the GIL."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import RLock, Thread
from typing import Any

import torch
from tqdm import tqdm

from icitris_learn.training.loop import enable_training, limit_threads

POLL_INTERVAL_SECONDS = 0.2


def start_worker(thread_count: int) -> subprocess.Popen[bytes]:
    """Return a process that serves one `exchange_messages`, and never outlives this one."""
    environment = {"OMP_NUM_THREADS": str(thread_count), "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | environment,
        start_new_session=True,  # Ctrl-C reaches the parent alone
    )


@contextmanager
def call_in_worker[T](function: Callable[..., T], *arguments: Any) -> Iterator[Future[T]]:
    """Yield the future result. Each process has half the threads until the exit ends the worker.

    Unlike `multiprocessing`, it does not import the caller's `__main__` again.
    """
    thread_count = torch.get_num_threads() // 2
    pending = [(function, arguments)]  # popped when sent, which frees large arguments
    del arguments
    with (
        start_worker(thread_count) as process,
        ThreadPoolExecutor(1) as executor,
        limit_threads(thread_count),
    ):
        try:
            yield executor.submit(exchange_messages, process, pending)
        finally:
            process.kill()


def exchange_messages(process: subprocess.Popen[bytes], pending: list[Any]) -> Any:
    """Send the `(function, arguments)` in `pending`, and return or raise the call's result."""
    assert process.stdin and process.stdout
    try:
        pickle.dump(pending.pop(), process.stdin)
        process.stdin.flush()
        result = pickle.load(process.stdout)
    except BrokenPipeError, EOFError, pickle.UnpicklingError:
        with suppress(BrokenPipeError):
            process.stdin.close()
        raise ChildProcessError(
            f"the training worker ended with status {process.wait()}, perhaps for lack of memory; "
            "set OMP_NUM_THREADS=1 to train without a worker"
        ) from None
    if isinstance(result, Exception):
        raise result
    return result


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
    os._exit(1)


def _exit_when_orphaned(parent_id: int) -> None:
    """A process that the parent forked keeps the pipe open after the parent's death."""
    while os.getppid() == parent_id:
        time.sleep(POLL_INTERVAL_SECONDS)
    os._exit(1)


def _serve_call() -> None:
    if os.name == "posix":
        Thread(target=_exit_when_orphaned, args=[int(sys.argv[1])], daemon=True).start()
    tqdm.set_lock(RLock())  # its default is a semaphore, which a killed worker would leak
    function, arguments = pickle.load(sys.stdin.buffer)
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    ThreadPoolExecutor(1).submit(_exit_with_parent)
    try:
        with enable_training():
            result = function(*arguments)
    except Exception as error:
        result = error
    pickle.dump(result, replies)
    replies.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve_call()
