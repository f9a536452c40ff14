"""`icitris demo`."""

from itertools import count
from pathlib import Path

from icitris_learn.cli.environments import get_env_id
from icitris_learn.cli.tables import format_model_table, format_scores_table

MIN_FRAMES = 1000
PLOTTED_FRAME_COUNT = 10


def demo(
    env: str = "voronoi",
    /,
    out: Path | None = None,
    frames: int = 150_000,
    seed: int = 0,
    effort: float = 1.0,
) -> None:
    """Record an environment, learn from its pixels, and compare the result with the truth.

    Args:
        env: voronoi, pinball or causal3d.
        out: A new or empty directory. By default, a new one inside ./icitris-demo.
        frames: The number of frames to record.
        seed: Seeds the recording and the training.
        effort: Multiplies the number of training steps.
    """
    import icitris_envs
    import icitris_learn
    from icitris_envs.config import check_integer
    from icitris_learn.config import TrainingConfig
    from icitris_learn.evaluation.plot import plot_result
    from icitris_learn.limits import MAX_FRAMES
    from icitris_learn.serialization.files import require_unused

    # Validate the training options before recording.
    TrainingConfig(seed=seed, effort=effort)
    check_integer("frames", frames, MIN_FRAMES, MAX_FRAMES)
    if out is None:
        candidates = (Path("icitris-demo", f"{env}-{index}") for index in count(1))
        out = next(directory for directory in candidates if not directory.exists())
    require_unused(out)
    icitris_envs.record_dataset(get_env_id(env), out / "data", frames, seed)
    buffer = icitris_envs.open_buffer(out / "data")
    model = icitris_learn.fit(buffer, seed=seed, out=out / "run", effort=effort)
    scores = icitris_learn.evaluate(model, out / "data", progress=True)
    sample = buffer.frames(slice(PLOTTED_FRAME_COUNT))
    plot_result(scores, sample, model.decode(model.encode(sample)), out / "result.png")
    paths = f"Picture: {out / 'result.png'}\nModel:   {out / 'run'}\nData:    {out / 'data'}"
    print(format_model_table(model), format_scores_table(scores), paths, sep="\n\n")
