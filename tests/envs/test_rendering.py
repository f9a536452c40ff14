import copy
import sys
import tracemalloc

import gymnasium
import imageio.v3 as iio
import numpy as np
import pytest

from icitris_envs import ENV_IDS, InputError, VideoWriter, play_in_window, record_video
from icitris_envs.play import KeyboardController
from icitris_envs.window import Window, pygame
from icitris_learn.cli.play import play


def test_the_window_shows_the_observation(make_env):
    env = make_env(render_mode="human")
    frame, _ = env.reset(seed=0)
    zoom = 512 // len(frame)
    displayed = pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1)
    assert np.array_equal(displayed[::zoom, ::zoom], frame[..., :3])
    assert copy.deepcopy(env).get_state() == env.get_state()
    env.close()


def test_key_events_become_targets():
    controller = KeyboardController(gymnasium.make(ENV_IDS["pinball"]).unwrapped, seed=0)

    def step_with_events(*events):
        for key, is_down in events:
            controller.handle_key(key, is_down)
        controller.advance_frame()
        return np.flatnonzero(controller.info["targets"]).tolist()

    assert step_with_events(("1", True), ("1", False), ("right", True)) == [0, 3]
    assert step_with_events() == [3]
    assert step_with_events(("right", False), ("z", True)) == []
    assert (
        step_with_events(("space", True), ("2", True), ("2", False)) == []
        and controller.step_count == 3
    )
    assert (
        step_with_events(("return", True)) == step_with_events() == [1]
        and controller.step_count == 4
    )
    step_with_events(("backspace", True))
    assert controller.step_count == 0


def test_play_requires_display_and_exits_on_close(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with pytest.raises(InputError, match="no display"):
        play("pinball")
    with pytest.raises(InputError, match="voronoi or pinball"):
        play("chess")
    with pytest.raises(InputError, match="takes positions"):
        play_in_window(ENV_IDS["voronoi"], variables=2, actions="position")
    events = iter(
        [
            [],
            [pygame.event.Event(pygame.KEYDOWN, key=pygame.K_1)],
            [pygame.event.Event(pygame.QUIT)],
        ]
    )
    monkeypatch.setattr(Window, "is_visible", True)
    monkeypatch.setattr(pygame.event, "get", lambda: next(events))
    play("voronoi", fps=1000)
    assert next(events, None) is None and not pygame.display.get_init()


@pytest.mark.parametrize(("suffix", "tolerance"), [(".gif", 0.3), (".mp4", 3)])
def test_video_matches_rendered_frames(make_env, tmp_path, suffix, tolerance):
    if suffix == ".mp4":
        pytest.importorskip("imageio_ffmpeg")
    env, path = make_env(render_mode="rgb_array"), tmp_path / f"clip{suffix}"
    record_video(env, path, steps=6, seed=0)
    env.reset(seed=0)
    for frame, targets in zip(iio.imiter(path), env.default_policy(0).sample(6), strict=True):
        env.step(targets)
        assert np.abs(frame[..., :3].astype(int) - env.render()).mean() < tolerance
    assert list(tmp_path.iterdir()) == [path]


def test_gif_is_lossless_for_few_colors_and_repeated_frames(tmp_path):
    frames = np.zeros((5, 21, 34, 3), np.uint8)
    frames[2:, 3:9, 20:] = np.random.default_rng(0).integers(256, size=(6, 14, 3))
    frames[4, 20, 33] = 7
    with VideoWriter(tmp_path / "a.gif", fps=5) as video:
        for frame in frames:
            video.add(frame)
    assert np.array_equal(iio.imread(tmp_path / "a.gif", mode="RGB"), frames)
    assert iio.immeta(tmp_path / "a.gif")["duration"] == 200


def test_gif_writer_memory_is_bounded(tmp_path):
    rng = np.random.default_rng(0)
    with VideoWriter(tmp_path / "a.gif") as video:
        video.add(np.zeros((64, 64, 3), np.uint8))
        tracemalloc.start()
        for _ in range(200):
            video.add(rng.integers(6, size=(64, 64, 3), dtype=np.uint8))
        allocated_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert allocated_bytes < (tmp_path / "a.gif").stat().st_size / 4


def test_video_writer_never_overwrites_or_leaves_partial_file(tmp_path, monkeypatch):
    path = tmp_path / "clip.gif"
    play("pinball", video=path, steps=2)
    content = path.read_bytes()
    with pytest.raises(InputError, match="exists"):
        play("voronoi", video=path, steps=2)
    with pytest.raises(InputError, match="shape"), VideoWriter(path, overwrite=True) as video:
        video.add(np.zeros((8, 8, 3), np.uint8))
        video.add(np.zeros((9, 8, 3), np.uint8))
    with pytest.raises(InputError, match="gif or"):
        VideoWriter(tmp_path / "clip.avi")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(InputError, match=r"icitris\[video\]"):
        VideoWriter(tmp_path / "clip.mp4")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == content
