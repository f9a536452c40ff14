#!/usr/bin/env python3
"""Install the last commit outside the checkout, make it read-only, and run the demo. Needs Linux.

`wheel` installs a built wheel with the extras, and `git` a local git URL without them. The
environments use the interpreter that runs this script.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SOURCES = "wheel", "git"
MIN_R2 = 0.98
COMMAND_BY_EXTRA = {
    "cluster": "benchmark --out grid --cluster local",
    "minari": "export demo/data --minari icitris/demo-v0",
    "video": "play voronoi --video clip.mp4",
}
# h5py, which Minari needs, has no build for Python 3.15.
EXTRAS = [extra for extra in COMMAND_BY_EXTRA if extra != "minari" or sys.version_info < (3, 15)]
# Root ignores file modes, unless it drops this capability.
DROP_CAPABILITY = "setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"


def run_command(*command: str | Path, **options: Any) -> subprocess.CompletedProcess:
    print("$", *command, file=sys.stderr, flush=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, **{"check": True, "env": environment} | options)


def install_project(source: str, clone: Path, prefix: Path) -> None:
    venv.create(prefix, with_pip=True, symlinks=True)
    pip = prefix / "bin/python", "-m", "pip", "--quiet", "--disable-pip-version-check"
    if source == "git":
        run_command(*pip, "install", f"git+{clone.as_uri()}")
    else:
        run_command(*pip, "wheel", "--no-deps", "--wheel-dir", clone / "dist", clone)
        (wheel,) = (clone / "dist").glob("*.whl")
        run_command(*pip, "install", f"{wheel}[{','.join(EXTRAS)}]")


def check_commands(source: str, prefix: Path, working_directory: Path, is_quick: bool) -> None:
    """The home directory is read-only too, so compiled kernels can be cached nowhere."""
    launcher = DROP_CAPABILITY if os.geteuid() == 0 else ()
    environment = {"HOME": str(prefix), "PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1"}

    def run_as_user(*command: str | Path, **options: Any) -> subprocess.CompletedProcess:
        return run_command(
            *launcher, *command, cwd=working_directory, env=environment, text=True, **options
        )

    if not run_as_user("touch", prefix / "probe", check=False, capture_output=True).returncode:
        sys.exit("the installation is not read-only")
    icitris = prefix / "bin/icitris"
    demo_options = ("--frames", "5000", "--effort", "0.05") if is_quick else ()
    run_as_user(icitris, "demo", "--out", "demo", *demo_options)
    result = run_as_user(
        icitris, "evaluate", "demo/run", "demo/data", "--json", stdout=subprocess.PIPE
    )
    r2 = json.loads(result.stdout)["r2_diag"]
    print(f"{source}: r2_diag is {r2:.4f}")
    if not is_quick and not r2 >= MIN_R2:
        sys.exit(f"expected r2_diag of at least {MIN_R2}")
    run_as_user(icitris, "report", "demo/run", "--out", "report.html")
    for extra, arguments in COMMAND_BY_EXTRA.items():
        if source == "git" or extra not in EXTRAS:
            result = run_as_user(icitris, *arguments.split(), check=False, capture_output=True)
            if result.returncode != 2 or f"[{extra}]" not in result.stderr:
                sys.exit(f"the error does not name the missing extra {extra}: {result.stderr}")


def check_source(source: str, directory: Path, is_quick: bool) -> None:
    clone, prefix, working_directory = (directory / name for name in ("clone", "venv", "work"))
    working_directory.mkdir(parents=True)
    run_command("git", "clone", "--quiet", ROOT, clone)
    install_project(source, clone, prefix)
    run_command("chmod", "-R", "a-w", prefix)
    try:
        check_commands(source, prefix, working_directory, is_quick)
    finally:
        run_command("chmod", "-R", "u+w", prefix)
    print(f"{source}: passed on Python {sys.version.split()[0]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    parser.add_argument("--quick", action="store_true", help="run a short demo, with no R² minimum")
    parser.add_argument("--keep", type=Path, help="a new directory in which to keep the results")
    args = parser.parse_args()
    for source in args.sources:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = args.keep or Path(temporary_directory)
            check_source(source, directory.resolve() / source, args.quick)


if __name__ == "__main__":
    main()
