"""`icitris`: parse the command line, and report invalid input without a traceback."""

import io
import sys
from collections.abc import Callable, Sequence

import tyro

from icitris_learn.cli.benchmark import benchmark
from icitris_learn.cli.check import check
from icitris_learn.cli.demo import demo
from icitris_learn.cli.evaluate import evaluate
from icitris_learn.cli.export import export
from icitris_learn.cli.merge import merge
from icitris_learn.cli.play import play
from icitris_learn.cli.record import record
from icitris_learn.cli.report import report
from icitris_learn.cli.train import train
from icitris_learn.errors import DataError, TrainingError

COMMANDS: tuple[Callable[..., int | None], ...]
COMMANDS = demo, record, check, train, evaluate, report, benchmark, play, merge, export
EXIT_FAILURE = 1
EXIT_USAGE_ERROR = 2
EXIT_INTERRUPTED = 130
RESUME_HINTS = {
    "record": "; the frames so far are kept, and --append adds to them and writes the splits",
    "train": "; run it again with --resume to continue",
    "benchmark": "; run it again to continue",
}


def main(args: Sequence[str] | None = None) -> int:
    args = sys.argv[1:] if args is None else args
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not encode a user's column names
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = tyro.extras.subcommand_cli_from_dict(
            {command.__name__: command for command in COMMANDS},
            prog="icitris",
            description="Causal environments, recorders and a fast iCITRIS learner.",
            args=args,
            config=(tyro.conf.FlagCreatePairsOff,),
        )
    except KeyboardInterrupt:
        hint = RESUME_HINTS.get(args[0], "") if args else ""
        print(f"\nicitris: interrupted{hint}", file=sys.stderr)
        return EXIT_INTERRUPTED
    except Exception as error:
        from icitris_envs import InputError  # lazily, since it imports Gymnasium

        if not isinstance(error, InputError | DataError | OSError | TrainingError):
            raise
        print(f"icitris: {error}", file=sys.stderr)
        return EXIT_FAILURE if isinstance(error, TrainingError) else EXIT_USAGE_ERROR
    return status or 0
