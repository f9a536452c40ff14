"""Stacked observations: the newest frame's variables, and velocities from the older frames."""

import numpy as np
import pytest
import torch

import icitris_learn
from icitris_learn.api import create_dataset
from icitris_learn.config import TrainingConfig
from icitris_learn.nn.encoders import PCAEncoder
from icitris_learn.nn.stacks import FrameStackEncoder, MotionEncoder
from icitris_learn.nn.transforms import Affine
from icitris_learn.serialization.registry import describe_modules, load_modules, serialize_weights
from icitris_learn.training.representation import encode_dataset
from icitris_learn.training.stacks import extend_to_stacks


def create_identity_encoder(size):
    encoder = PCAEncoder(size, size)
    for tensor in encoder.state_dict().values():
        if tensor.shape == (size, size):
            tensor.copy_(torch.eye(size))
    return encoder


def simulate_wheel(count):
    """Return an angle's cosine and sine, the angular velocity, and the targets of both."""
    rng = np.random.default_rng(0)
    targets, angles, speeds = rng.random((count, 2)) < 0.1, np.zeros(count), np.zeros(count)
    for t in range(1, count):
        drift = 0.95 * speeds[t - 1] + 0.05 * rng.normal()
        speeds[t] = rng.uniform(-1, 1) if targets[t, 1] else drift
        angles[t] = rng.uniform(0, 2 * np.pi) if targets[t, 0] else angles[t - 1] + 0.2 * speeds[t]
    return np.c_[np.cos(angles), np.sin(angles)].astype("f"), speeds, targets


@pytest.mark.parametrize("frame_shape", [(5,), (3, 4), (3, 4, 2)])
@pytest.mark.parametrize("frame_count", [1, 3])
def test_frame_stack_encoder_reads_each_frame_and_restores_the_stack(frame_shape, frame_count):
    frames = np.random.default_rng(0).normal(size=(6, *frame_shape)).astype("f")
    stacks, size = icitris_learn.stack_frames(frames, 3), frames[0].size
    transforms = create_identity_encoder(size), Affine.from_matrix(2 * torch.eye(size))
    modules = [FrameStackEncoder(stacks.shape[1:], 3, frame_count, transforms)]
    (encoder,) = load_modules(describe_modules(modules), serialize_weights(modules))
    expected = np.hstack([2 * frames[i : i + 4].reshape(4, -1) for i in range(3)][-frame_count:])
    assert np.allclose(encoder.reader()(stacks), expected)
    assert np.allclose(encoder(torch.tensor(stacks).flatten(1)), expected)
    if frame_count == 1:
        stacks = np.concatenate([icitris_learn.stack_frames([x] * 3, 3) for x in frames[2:]])
    assert np.allclose(encoder.inverse(torch.tensor(expected)), stacks.reshape(4, -1))


def test_motion_encoder_replaces_a_jump_by_the_previous_change():
    encoder = MotionEncoder([0, 1], 3, 1, 3, 4)
    encoder.max_changes.fill_(1)
    rows = torch.tensor([[0, 0, 0.5, 0.1, 0.7, 9], [0, 0, 9, 0.1, -9, 0.4]])
    positions, changes = encoder.select_changes(rows)
    assert np.allclose(positions, [[0.7, 0.1], [-9, 0.4]])
    assert np.allclose(changes, [[0.2, 0.1], [0, 0.3]])


@pytest.mark.training
def test_a_block_without_a_variable_in_one_frame_gets_the_velocity(context):
    positions, speeds, targets = simulate_wheel(6000)
    readings = np.c_[positions, positions[:, 0] ** 2]  # the last block repeats the angle
    buffer = icitris_learn.open_data(icitris_learn.from_arrays(readings, targets), stack=3)
    dataset = create_dataset(buffer)
    frames = encode_dataset([create_identity_encoder(3)], dataset.select_newest_frames(), context)
    static = frames.assign_blocks(torch.tensor([0, 0, 1]))
    sampler = dataset.create_sampler(dataset.targeted, context.device)
    result = extend_to_stacks(static, dataset, sampler, TrainingConfig(), context)
    assert result.assignment.tolist() == [0, 0, 1]
    is_visible = ~targets[2:, 0]
    assert np.corrcoef(result.latents[is_visible, 2], speeds[2:][is_visible])[0, 1] ** 2 > 0.9


@pytest.mark.training
def test_older_frames_do_not_change_variables_that_the_newest_one_shows(linear_system, tmp_path):
    targets = np.random.default_rng(0).random((4000, 2)) < 0.15
    values = linear_system(np.zeros((2, 2)), 0.9 * np.eye(2), targets)[0].numpy()[1:]
    readings = values @ np.array([[1, 0.5, -1], [0.7, -1, 0.2]], "f")
    buffer = icitris_learn.from_arrays(readings, targets)
    icitris_learn.fit(buffer, stack=3, effort=0.2, out=tmp_path, progress=False)
    model = icitris_learn.load(tmp_path)
    latents = model.encode(icitris_learn.stack_frames(readings, 3))
    assert model.assignment.tolist() == [0, 1]
    assert (np.corrcoef(latents.T, values[2:].T)[:2, 2:].diagonal() ** 2 > 0.98).all()
    assert np.allclose(model.decode(latents)[:, -3:], readings[2:], atol=0.05)


@pytest.mark.training
def test_a_position_without_targets_is_unassigned_beside_its_velocity():
    rng, states = np.random.default_rng(0), np.zeros((4000, 2), "f")
    targets = rng.random((len(states), 1)) < 0.1
    for t, (speed, position) in enumerate(states[:-1], 1):
        speed = 0.9 * speed - 0.05 * position + 0.1 * rng.normal()
        speed = rng.normal() if targets[t, 0] else speed
        states[t] = speed, position + 0.2 * speed
    buffer = icitris_learn.from_arrays(states[:, 1:], targets)
    model = icitris_learn.fit(buffer, stack=2, effort=0.1, progress=False)
    latents = model.encode(icitris_learn.stack_frames(states[:, 1:], 2))
    assert model.assignment.tolist() == [0, -1]
    assert np.corrcoef(latents[:, 0], states[1:, 0])[0, 1] ** 2 > 0.8
    with pytest.raises(icitris_learn.DataError, match="velocities"):
        model.front_end()


@pytest.mark.training
def test_more_variables_than_sensors_train_on_whole_stacks():
    positions, _, targets = simulate_wheel(1000)
    buffer = icitris_learn.from_arrays(positions[:, :1], targets)
    model = icitris_learn.fit(buffer, stack=2, force=True, effort=0.01, progress=False)
    assert model.assignment.tolist() == [0, 1]


@pytest.mark.training
def test_training_on_whole_stacks_resumes(tmp_path, monkeypatch):
    positions, _, targets = simulate_wheel(1000)
    images = positions[:, 0, None, None] * np.arange(16, dtype="f").reshape(4, 4)
    buffer = icitris_learn.from_arrays(images, targets)
    options = {"stack": 2, "force": True, "effort": 0.01, "progress": False, "out": tmp_path}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("icitris_learn.training.pipeline.fit_dynamics", lambda *_: 1 / 0)
        icitris_learn.fit(buffer, **options)
    assert icitris_learn.fit(buffer, resume=True, **options).assignment.tolist() == [0, 1]
