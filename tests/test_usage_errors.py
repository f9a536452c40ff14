"""Every command rejects invalid input with status 2 and its cause, and changes no file."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import icitris_envs
import icitris_learn
from icitris_learn.cli.main import COMMANDS, main

ROW_COUNT = 1000
INVALID_DIRECTORIES = {
    "absent": "absent does not exist",
    "empty": "holds neither",
    "partial-manifest": "buffer.json is not valid JSON",
    "pickled-manifest": "buffer.json is not valid JSON",
    "oversized-manifest": "exceeds the limit",
    "newer-buffer": "version 2",
}
INVALID_BUFFERS = INVALID_DIRECTORIES | {
    "partial-frames": "frames.zst is truncated",
    "partial-steps": "steps.bin is truncated",
}
INVALID_TABLES = {
    "absent.csv": "absent.csv does not exist",
    "partial.csv": "line 1001",
    "partial.csv.gz": "truncated",
    "pickled.csv": "not UTF-8",
    "oversized.csv": "33 variables",
}
INVALID_FILES = INVALID_TABLES | {
    "partial.npz": "truncated",
    "clip.gif": "clip.gif",
    "mismatched.npz": "rows of targets",
    "mismatched-published": "rows of targets",
    "pickled.npz": "is pickled",
    "pickled-published": "is pickled",
    "pickled.pkl": "unsupported suffix",
    "oversized.npz": "are not supported",
}
UNUSABLE = {"nan.csv": "NaN", "infinite.npz": "infinite", "constant.csv": "never change"}
INVALID_MODELS = {
    "absent": "holds no model.json",
    "data": "holds no model.json",
    "partial-weights": "missing or corrupt",
    "pickled-weights": "missing or corrupt",
    "partial-description": "model.json is corrupt",
    "oversized-description": "is invalid",
    "newer-model": "version 3",
}
INVALID_INPUTS = {
    "check {}": INVALID_BUFFERS | INVALID_FILES,
    "train {} --out new": INVALID_BUFFERS | INVALID_FILES | UNUSABLE,
    "report run --out new.html --data {}": INVALID_BUFFERS | INVALID_FILES,
    "evaluate run {}": INVALID_DIRECTORIES | INVALID_TABLES,
    "merge data {} --out new": INVALID_BUFFERS,
    "export {} --published new": INVALID_BUFFERS,
    "evaluate {} data": INVALID_MODELS,
    "report {} --out new.html": INVALID_MODELS,
    "record voronoi --variables 2 --size 16 --frames 9 --append --out {}": {
        name: cause for name, cause in INVALID_BUFFERS.items() if name not in ("absent", "empty")
    },
}
USAGE_ERRORS = {
    command.format(name): cause
    for command, inputs in INVALID_INPUTS.items()
    for name, cause in inputs.items()
} | {
    "evaluate run other": "has 2 variables",
    "evaluate run partial-truth": "factors.bin is truncated",
    "evaluate run no-truth": "no ground truth",
    "evaluate run wrong-truth": "system.json is corrupt",
    "evaluate run decimal-truth": "an integer",
    "evaluate run infinite-truth": "NaN or infinite",
    "evaluate run data --stack 0": "stack",
    "evaluate run nan.csv": "has 2 variables",
    "report run --out new.html --data other": "has 2 variables",
    "report run --out new.html --restarts 1000": "restarts",
    "report run --out nan.csv": "--overwrite",
    "report run --out new.html --dot nan.csv": "--overwrite",
    "report run --out new.html --dot nan.csv/new.dot": "nan.csv",
    "report run --out nan.csv/new.html": "nan.csv",
    "report run --out data": "is a directory",
    "check data --stack 1000000000": "stack",
    "check data --longest-side 5": "apply only to",
    "check clip.gif --longest-side -1": "longest_side",
    "check nan.csv --sensors z": "no column 'z'",
    "check nan.csv --decimal x": "decimal mark",
    "train data --out run": "--resume",
    "train data --out run --resume --seed 5": "began with seed",
    "train data --out data": "already exists",
    "train data --out nan.csv": "already exists",
    "train data --out new --method magic": "icitris-enco",
    "train data --out new --parts vae magic": "target-classifier",
    "train data --out new --preset magic": "paper-pinball",
    "train data --out new --seed -1": "seed",
    "train data --out new --effort nan": "effort",
    "train data --out new --effort 1e9": "effort",
    "train data --out new --device abacus": "try cpu",
    "record chess --out new": "voronoi or pinball",
    "record voronoi --out data": "--append",
    "record voronoi --out data --append": "another environment",
    "record voronoi --out run": "not a buffer",
    "record voronoi --out nan.csv": "is a file",
    "record voronoi --out new --frames -5": "frames",
    "record voronoi --out new --frames 1000000000000": "frames",
    "record voronoi --out new --variables 1000": "variables",
    "record voronoi --out new --size 100000": "size",
    "record voronoi --out new --size": "size",
    "record voronoi --out new --noise-scale inf": "noise_scale",
    "record voronoi --out new --frame-skip 1000000000": "frame_skip",
    "record voronoi --out new --policy single --target-rate nan": "rate",
    "record voronoi --out new --never-targeted ball": "no variable 'ball'",
    "record pinball --out new --variables 4": "no option 'variables'",
    "record causal3d --out new --meshes empty": "holds 0",
    "record causal3d --out new --meshes pickled-meshes": "has no faces",
    "merge data other --out new": "does not match",
    "merge data data --out new": "listed twice",
    "merge data --out run": "already exists",
    "merge partial-truth --out new": "factors.bin is truncated",
    "merge --out new": "at least one",
    "export data": "either --published",
    "export data --published run": "already exists",
    "export data --published new --episode 7": "--episode",
    "export partial-truth --published new": "factors.bin is truncated",
    "export wrong-truth --published new": "system.json is corrupt",
    "play chess": "voronoi or pinball",
    "play voronoi": "no display",
    "play voronoi --fps nan": "fps",
    "play voronoi --video clip.gif": "already exists",
    "play voronoi --video new.txt": ".gif or .mp4",
    "play voronoi --video new.gif --steps 0": "steps",
    "play voronoi --video new.gif --steps 1000000000000": "steps",
    "play voronoi --video new.gif --seed -1": "seed",
    "demo chess --out new": "voronoi or pinball",
    "demo --out data": "already exists",
    "demo --frames 10": "frames",
    "demo --frames 500000000": "frames",
    "demo --effort inf": "effort",
    "benchmark --out data": "already exists",
    "benchmark --out new --settings chess": "no setting",
    "benchmark --out new --methods magic": "no method",
    "benchmark --out new --seeds -1": "seed",
    "benchmark --out new --seeds": "seed",
    "benchmark --out new --frames 1000000000000": "frames",
    "benchmark --out new --workers 0": "worker",
    "benchmark --out new --effort nan": "effort",
    "benchmark --out new --partition cpu": "--cluster",
    "benchmark --out partial-grid": "benchmark.json is corrupt",
}


def truncate_content(content):
    return content[: len(content) // 2]


def create_pickle(content=None):
    return pickle.dumps(np.arange(3))


def create_replacer(old, new):
    return lambda content: content.replace(old, new)


CORRUPTIONS = {
    "partial-frames": ("data/frames.zst", truncate_content),
    "partial-steps": ("data/steps.bin", truncate_content),
    "partial-manifest": ("data/buffer.json", truncate_content),
    "partial-truth": ("data/splits/test_indep/truth/factors.bin", truncate_content),
    "wrong-truth": ("data/truth/system.json", create_replacer(b'"variable": 1', b'"variable": 9')),
    "decimal-truth": (
        "data/truth/system.json",
        create_replacer(b'"variable": 1', b'"variable": 1.0'),
    ),
    "infinite-truth": (
        "data/truth/system.json",
        create_replacer(b'"gain": 1.0', b'"gain": Infinity'),
    ),
    "pickled-manifest": ("data/buffer.json", create_pickle),
    "oversized-manifest": ("data/buffer.json", create_replacer(b" 16,", b" 160000,")),
    "newer-buffer": ("data/buffer.json", create_replacer(b'"version": 1', b'"version": 2')),
    "partial-weights": ("run/model.safetensors", truncate_content),
    "pickled-weights": ("run/model.safetensors", create_pickle),
    "partial-description": ("run/model.json", truncate_content),
    "oversized-description": (
        "run/model.json",
        create_replacer(b'"values": ', b'"values": 1000000000'),
    ),
    "newer-model": ("run/model.json", create_replacer(b'"version": 2', b'"version": 3')),
}


def create_directories():
    for name, frames, variables in (("data", ROW_COUNT, 2), ("other", 9, 3)):
        voronoi = icitris_envs.ENV_IDS["voronoi"]
        icitris_envs.record_dataset(voronoi, name, frames, variables=variables, size=16)
    icitris_learn.fit("data", out="run", effort=0.01, progress=False)
    for name, (original, corrupt) in CORRUPTIONS.items():
        directory, _, file = original.partition("/")
        shutil.copytree(directory, name)
        Path(name, file).write_bytes(corrupt(Path(original).read_bytes()))
    shutil.rmtree(shutil.copytree("data", "no-truth") + "/truth")
    for name in (
        "empty",
        "partial-grid",
        "pickled-meshes",
        "pickled-published",
        "mismatched-published",
    ):
        Path(name).mkdir()
    Path("partial-grid/benchmark.json").write_text('{"frames": 1')
    for name in ("pickled.pkl", "pickled.csv", *(f"pickled-meshes/{n}.obj" for n in range(7))):
        Path(name).write_bytes(create_pickle())


def create_files():
    rng = np.random.default_rng(0)
    values, targets = rng.normal(size=(ROW_COUNT, 3)), rng.random((ROW_COUNT, 2)) < 0.2
    values_with_nan = np.where(np.arange(ROW_COUNT)[:, None] == 7, np.nan, values)
    options = {"fmt": "%g", "delimiter": ",", "comments": "", "header": "a,b,true_c0,do_c0,do_c1"}
    for name, rows in (("partial", values), ("nan", values_with_nan), ("constant", 0 * values)):
        np.savetxt(f"{name}.csv", np.hstack([rows, targets]), **options)
    np.savetxt("partial.csv.gz", np.hstack([values, targets]), **options)
    Path("oversized.csv").write_text("a," + ",".join(f"do_{n}" for n in range(33)))
    np.savez("partial.npz", observations=values, targets=targets)
    np.savez("mismatched.npz", observations=values, targets=targets[5:])
    np.savez(
        "infinite.npz", observations=np.nan_to_num(values_with_nan, nan=np.inf), targets=targets
    )
    np.savez("pickled.npz", observations=values.astype(object), targets=targets)
    np.savez_compressed("oversized.npz", observations=np.zeros((2, 2**15)), targets=targets[:2])
    images = rng.integers(256, size=(9, 16, 16, 3), dtype=np.uint8)
    np.savez("mismatched-published/train.npz", images=images, targets=targets)
    np.savez("pickled-published/train.npz", images=images, targets=targets[:8].astype(object))
    Path("clip.csv").write_text("do_c0,do_c1\n" + "0,1\n" * 9)
    with icitris_envs.VideoWriter("clip.gif") as video:
        for image in images:
            video.add(image)
    for path in map(Path, ("partial.npz", "partial.csv.gz", "clip.gif")):
        path.write_bytes(truncate_content(path.read_bytes()))
    Path("partial.csv").write_bytes(Path("partial.csv").read_bytes()[:-8])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("usage-errors"))
        create_directories()
        create_files()
        yield Path.cwd()


def get_modification_times(directory):
    paths = (path for path in directory.rglob("*") if path.suffix != ".lock")
    return {path: path.is_file() and path.stat().st_mtime_ns for path in paths}


@pytest.mark.parametrize("arguments", USAGE_ERRORS)
def test_usage_error_exits_with_status_2_and_names_its_cause(directory, capsys, arguments):
    before = get_modification_times(directory)
    assert main(arguments.split()) == 2
    output = capsys.readouterr()
    assert USAGE_ERRORS[arguments] in output.err and not output.out
    assert get_modification_times(directory) == before


@pytest.mark.parametrize("name", UNUSABLE)
def test_check_exits_with_status_1_on_readable_but_unusable_data(directory, capsys, name):
    assert main(["check", name]) == 1
    assert UNUSABLE[name] in capsys.readouterr().out


def test_every_command_has_usage_error_cases():
    assert {arguments.split()[0] for arguments in USAGE_ERRORS} == {
        command.__name__ for command in COMMANDS
    }
