import json
import subprocess
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pandas as pd
import pytest

import icitris_envs
import icitris_learn
from icitris_learn import DataError
from icitris_learn.cli.main import main
from icitris_learn.diagnostics.checks.effects import _classify_scores
from icitris_learn.diagnostics.checks.traces import LagScores

NAMES = "valve", "heater", "fan"
POLICIES = {
    "independent": lambda state, last, draws: draws < 0.15,
    "every step": lambda state, last, draws: draws == draws.max(),
    "runs": lambda state, last, draws: last ^ (draws < np.where(last, 0.1, 0.03)),
    "threshold": lambda state, last, draws: np.roll(state, 1) > 0.5,
    "limit": lambda state, last, draws: np.abs(state) > 0.6,
    "agent": lambda state, last, draws: draws < 1 / (1 + np.exp(2 - 5 * state)),
}


def simulate_rig(policy="independent", persistence=0.9, steps=5000, reset=1.0):
    """Five sensors on three drifting variables. Row t's targets produce row t."""
    rng = np.random.default_rng(0)
    state, targets = np.zeros((steps, 3)), np.zeros((steps, 3), bool)
    for t, noise in enumerate(rng.normal(size=(steps - 1, 3)), 1):
        targets[t] = POLICIES[policy](state[t - 1], targets[t - 1], rng.random(3))
        state[t] = np.where(targets[t], reset * noise, persistence * state[t - 1] + 0.3 * noise)
    return state @ rng.normal(size=(3, 5)) * [1, 1e3, 1e-3, 1, 1], targets


def find_defects(observations, targets, severities=("error", "warning"), **options):
    buffer = icitris_learn.from_arrays(observations, targets, variable_names=NAMES)
    findings = icitris_learn.check(buffer, **options).findings
    return {finding.kind: finding.names for finding in findings if finding.severity in severities}


def shift_targets(targets, steps, columns):
    targets = targets.copy()
    targets[:, columns] = np.roll(targets[:, columns], steps, 0)
    return targets


@pytest.mark.parametrize("persistence", [0, 0.9])
@pytest.mark.parametrize("policy", POLICIES)
def test_valid_data_have_no_findings_under_any_policy(policy, persistence):
    assert not find_defects(*simulate_rig(policy, persistence))


def test_a_rule_that_resets_to_zero_is_not_taken_for_late_logging():
    assert not find_defects(*simulate_rig("limit", 0.95, 20_000, reset=0))


@pytest.mark.parametrize("policy", ["independent", "runs", "threshold"])
def test_resets_to_a_constant_are_accepted(policy):
    assert not find_defects(*simulate_rig(policy, reset=0))


@pytest.mark.parametrize("policy", ["threshold", "limit", "agent"])
def test_an_agents_early_targets_are_detected_and_aligned(policy):
    observations, targets = simulate_rig(policy)
    early = observations[:-1], targets[1:]
    assert list(find_defects(*early)) == ["early_targets"]
    assert not find_defects(*early, early_targets=True)


def test_early_targets_option_shifts_targets_and_actions_within_episodes():
    table = pd.DataFrame(
        {
            "episode": [0, 0, 0, 0, 1, 1, 1],
            "x": [0.5, 0.1, 0.7, 0.2, 0.9, 0.3, 0.8],
            "do_a": [0, 1, 0, None, 1, 1, None],
            "action_u": [3.0, 1.0, 4.0, 0.0, 5.0, 2.0, 0.0],
        }
    )
    buffer = icitris_learn.open_data(table, early_targets=True, actions=True)
    before, after, targets = buffer[:]
    assert (before[:, 0].tolist(), after[:, 0].tolist()) == ([0.1, 0.7, 0.3], [0.7, 0.2, 0.8])
    assert targets[:, 0].tolist() == [True, False, True]
    assert buffer.actions()[:, 0].tolist() == [1, 4, 2]


def test_pushes_on_a_cart_are_not_perfect_interventions():
    env, rng, rows = gymnasium.make("CartPole-v1"), np.random.default_rng(0), []
    for episode in range(100):
        rows.append((env.reset(seed=episode)[0], [0], episode))
        terminated = False
        while not terminated:
            observation, _, terminated, *_ = env.step(action := int(rng.integers(2)))
            rows.append((observation, [action], episode))
    result = icitris_learn.check(icitris_learn.from_arrays(*zip(*rows, strict=True)))
    assert not result.ok and result.findings[-1].kind == "imperfect_targets"


@pytest.mark.parametrize(
    ("mean", "std", "kind"), [(1.0, 0.3, "imperfect_targets"), (0.0, 1.0, "soft_targets")]
)
def test_a_target_that_adds_to_its_variable_is_named(mean, std, kind):
    observations, targets = simulate_rig()
    targets[:, 2] = targets[::-1, 2]
    rng, level = np.random.default_rng(1), np.zeros(len(targets))
    for t in range(1, len(level)):
        level[t] = 0.9 * level[t - 1] + rng.normal(*((mean, std) if targets[t, 2] else (0, 0.3)))
    assert find_defects(np.c_[observations, level], targets) == {kind: ("fan",)}


@pytest.mark.parametrize("sentinel", [-9999, 999.9, -999.25, 65535, -32768, 9.97e36, 99])
@pytest.mark.parametrize("rows", [[1234], slice(1234, None, 3)])
def test_a_sentinel_is_an_error_that_names_its_column_and_row(sentinel, rows):
    observations, targets = simulate_rig(steps=2000)
    observations[rows, 3] = sentinel
    (finding,) = icitris_learn.check((observations.astype(np.float32), targets)).findings
    assert (finding.severity, finding.kind) == ("error", "sentinel_values")
    assert "row 1235 of the data (index 1234), in column 3" in finding.cause


def test_switches_and_saturated_sensors_hold_no_sentinel():
    observations, targets = simulate_rig()
    switch, saturated = np.arange(5000) // 50 % 2 * 255, observations[:, 1].clip(-999, 999)
    observations[77, 0] = 500
    kinds = find_defects(np.c_[observations, switch, saturated], targets, ["error", "note"])
    assert list(kinds) == ["outliers"]


def test_masked_values_are_an_error_that_names_their_column_and_row():
    observations, targets = simulate_rig(steps=600)
    masked = np.ma.array(observations, mask=False)
    assert len(icitris_learn.from_arrays(masked, targets)) == 599
    masked[17, 2] = np.ma.masked
    for values in (masked, list(masked)):
        with pytest.raises(DataError, match="masked values, first at row 17, column 2"):
            icitris_learn.check((values, targets))


def test_a_variable_that_the_components_miss_is_not_rejected():
    rng = np.random.default_rng(0)
    targets = rng.random((3000, 3)) < 0.15
    frames = rng.normal(size=(3000, 16, 16)).repeat(2, 1).repeat(2, 2)
    frames[:, :16, :8] += 3 * targets[:, 0, None, None]
    frames[:, 25, 25] = 0.05 * targets[:, 2]
    assert find_defects(frames, targets) == {"faint_trace": ("heater",)}


@pytest.mark.parametrize("policy", ["independent", "every step", "runs"])
@pytest.mark.parametrize("columns", [[0, 1, 2], [1]])
@pytest.mark.parametrize(("steps", "kind"), [(1, "late_targets"), (-1, "early_targets")])
def test_shifted_targets_are_named_with_their_direction(policy, columns, steps, kind):
    observations, targets = simulate_rig(policy)
    names = tuple(NAMES[i] for i in columns)
    assert find_defects(observations, shift_targets(targets, steps, columns)) == {kind: names}


@pytest.mark.parametrize(
    ("steps", "columns", "expected"),
    [
        (0, [], []),
        (1, [0, 1, 2], [("late_targets", ("c0", "c1", "c2"))]),
        (1, [1], [("late_targets", ("c1",))]),
        (-1, [2], [("early_targets", ("c2",))]),
        (777, [0], [("no_trace", ("c0",))]),
    ],
)
def test_voronoi_pixels_show_each_defect(voronoi, steps, columns, expected):
    buffer = icitris_envs.open_buffer(voronoi)
    data = buffer.frames(slice(None)), shift_targets(buffer.targets(), steps, columns)
    assert [(f.kind, f.names) for f in icitris_learn.check(data).findings] == expected


@pytest.mark.parametrize(
    ("env", "options"),
    [("pinball", {}), ("voronoi", {"temporal_graph": "none", "target_noise": 0.1})],
)
def test_short_benchmarks_pass(tmp_path, env, options):
    icitris_envs.record_dataset(icitris_envs.ENV_IDS[env], tmp_path, 3000, **options)
    assert not icitris_learn.check(tmp_path).findings


def test_the_chamber_passes_until_its_flags_are_moved_up(shared_data):
    buffer = icitris_learn.open_data(shared_data / "chamber/sensors.csv.gz")
    assert not icitris_learn.check(buffer).findings
    (finding,) = icitris_learn.check((buffer.frames(slice(-1)), buffer.targets())).findings
    assert (finding.kind, len(finding.names)) == ("early_targets", 5)


@pytest.mark.parametrize(
    ("fan", "expected", "suffices"),
    [
        (lambda t: t[:, 0], {"identical_targets": ("valve", "fan")}, False),
        (lambda t: ~t[:, 1], {"complementary_targets": ("heater", "fan")}, False),
        (lambda t: np.arange(len(t)) % 300 == 1, {"few_interventions": ("fan",)}, False),
        (lambda t: t[::-1, 2], {"no_trace": ("fan",)}, True),
        (lambda t: False, {"never_targeted": ("fan",)}, True),
    ],
)
def test_an_invalid_target_is_named(fan, expected, suffices):
    observations, targets = simulate_rig()
    targets[:, 2] = fan(targets)
    assert find_defects(observations, targets) == expected
    assert icitris_learn.targets_suffice(targets) == suffices


def test_a_constant_sensor_is_a_note_and_a_missing_value_an_error():
    observations, targets = simulate_rig()
    observations[:, 3] = 7
    assert find_defects(observations, targets, ["error", "note"]) == {
        "constant_sensors": ("column 3",)
    }
    assert icitris_learn.check((observations, targets)).ok
    observations[4321, 1] = np.nan
    assert find_defects(observations, targets) == {"missing_values": ("column 1",)}


def test_stacking_shows_a_hidden_velocity_and_preserves_the_timing_checks():
    velocities, targets = simulate_rig()
    positions = np.zeros_like(velocities)
    for t in range(1, len(positions)):
        positions[t] = 0.9 * positions[t - 1] + velocities[t]
    assert not find_defects(positions, targets, stack=2)
    assert find_defects(positions, np.roll(targets, 1, 0), stack=2) == {"late_targets": NAMES}


@pytest.mark.training
def test_training_rejects_shifted_targets_unless_forced(tmp_path):
    observations, targets = simulate_rig()
    data, options = (observations[1:], targets[:-1]), {"effort": 0.02, "progress": False}
    with pytest.raises(DataError, match=r"c0, c1 and c2 are logged a step late.*up one row"):
        icitris_learn.fit(data, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
    assert icitris_learn.fit(data, force=True, **options).observation_shape == (5,)
    with pytest.raises(DataError, match="always equal"):
        icitris_learn.fit((observations, targets[:, [0, 0]]), force=True, **options)


def test_an_empty_ring_is_rejected():
    with pytest.raises(icitris_envs.InputError, match="record into it first"):
        icitris_learn.fit(icitris_envs.RingBuffer(10))


def test_the_command_gives_its_verdict_as_a_status_and_keeps_names_as_text(tmp_path, capsys):
    observations, targets = simulate_rig()
    names = ["<script>", "=1+1", "%s {0}"]
    for file, flags in (("good", targets), ("early", np.roll(targets, -1, 0))):
        np.savez(tmp_path / file, observations=observations, targets=flags, variable_names=names)
    assert main(["check", str(tmp_path / "good.npz")]) == 0
    assert "\n=1+1 " in capsys.readouterr().out
    assert main(["check", str(tmp_path / "early.npz"), "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert not result["ok"] and result["findings"][0]["names"] == names
    assert main(["check", str(tmp_path / "early.npz"), "--early-targets"]) == 0
    assert "can identify" not in capsys.readouterr().out
    assert main(["check", str(tmp_path / "absent.csv")]) == 2


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "icitris_learn", "check", "--help"]
    printed = subprocess.run(command, capture_output=True, check=True)
    assert b"--target-prefix" in printed.stdout and b"torch" not in printed.stderr


@pytest.mark.parametrize(
    ("own", "has_all", "expected"),
    [(4.4, False, ""), (1.0, False, "early_targets"), (4.4, True, "early_targets")],
)
def test_a_faint_variable_with_a_temporal_child_is_not_logged_early(own, has_all, expected):
    sample = SimpleNamespace(support=np.array([2500]), component_count=112)
    traces = LagScores(*np.array([[0.9], [own], [16.1]]))
    assert _classify_scores(sample, traces, 1.0, has_all).tolist() == [expected]
