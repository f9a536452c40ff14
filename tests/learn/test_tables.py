import gzip
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from icitris_learn import DataError, open_data
from icitris_learn.cli.main import main

CLEAN = """\
episode,volts,do_valve,flow,do_fan,true_valve
a,1.5,0,-20,0,9
a,2.25,1,3e2,0,8
a,0.125,0,10,1,7
b,4,0,5,0,6
b,1.75,1,7,1,5
"""


def open_text(tmp_path, text, **options):
    (tmp_path / "rig.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return open_data(tmp_path / "rig.csv", **options)


def add_column(header, *cells):
    lines = zip((header, *cells), CLEAN.splitlines(), strict=True)
    return "".join(f"{cell},{line}\n" for cell, line in lines)


def assert_is_clean(buffer):
    before, after, targets = buffer[:]
    assert before.tolist() == [[1.5, -20], [2.25, 300], [4, 5]]
    assert after.tolist() == [[2.25, 300], [0.125, 10], [1.75, 7]]
    assert targets.tolist() == [[1, 0], [0, 1], [1, 1]]
    assert (buffer.variable_names, buffer.observation_names) == (
        ("valve", "fan"),
        ("volts", "flow"),
    )


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("do_", "DO_").replace("true_", "True ").replace("episode", "Episode"),
        CLEAN.replace(",0,", ",FALSE,").replace(",1,", ",True,"),
        CLEAN.replace("\n", "\n,,,,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        "Rig 7; do_ columns are targets,,\n\n" + CLEAN,
        CLEAN.replace("b,4,0,5,0", "b,4,,5,"),
        CLEAN.replace(",9\n", ",unknown\n"),
        add_column("", 0, 1, 2, 3, 4),
        add_column("Time (s)", 0.0, 0.1, 0.2, 0.0, 0.1),
        add_column("", *(f"2026-01-0{day}T10:00:00+01:00" for day in "12356")),
        add_column("when", "30/01/2026", "31/01/2026", "01/02/2026", "02/02/2026", "03/02/2026"),
        add_column("when", "1/31/26 11:00 PM", "2/1/26", "2/1/26 1:00 AM", "2/2/26", "2/2/26 1:00"),
        add_column("when", "23:59:58", "23:59:59", "00:00:00", "00:00:01", "00:00:02"),
        add_column("Remarks", '"loose', "ok", 'a 5" pipe', '"x, y"', '"'),
        add_column("note", '"two\nlines"', "", '"three\n\nlines"', "", ""),
        add_column("unused", *[""] * 5),
        add_column("session", *"11111"),
        CLEAN.replace(",8\n", ',"8\n').replace(",6\n", ',6"\n'),
        CLEAN.replace("\n", "\r"),
        "# " + CLEAN,
        add_column("when", "23:57", "23:58", "23:59", "00:00", "00:01"),
        add_column("when", "11:59 PM", "12:00 AM", "12:01 AM", "12:02 AM", "12:03 AM"),
        add_column("when", *(f"20260101T10000{second}" for second in range(5))),
        CLEAN.replace(",7\n", ",7,,\n\n  \n"),
        CLEAN + "\n\n",
        CLEAN.replace("\na,1.5", "\n,V,,l/s,,\na,1.5"),
        CLEAN + "Total,9.625,2,302,2,35\n",
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("-20", "(20)").replace("3e2", "３００"),
        *(
            CLEAN.replace("episode", name)
            for name in ("episode_id", "episode_index", "EpisodeID", "trial", "Run No.", "ep_uuid")
        ),
        *(CLEAN.replace("episode", name) for name in ("info/episode_id", "current_episode")),
    ],
)
def test_spreadsheet_variants_give_the_clean_result(tmp_path, text):
    assert_is_clean(open_text(tmp_path, text))


def test_gzip_and_other_names(tmp_path):
    text = add_column("note", *"vwxyz").replace("do_", "set:").replace("true_", "gt_")
    (tmp_path / "rig.csv.gz").write_bytes(gzip.compress(text.replace("episode", "trial").encode()))
    names = {"target_prefix": "set:", "truth_prefix": "gt_", "episode_column": "trial"}
    assert_is_clean(open_data(tmp_path / "rig.csv.gz", ignore="note", **names))
    assert_is_clean(open_data(tmp_path / "rig.csv.gz", sensors=["volts", "flow"], **names))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        (CLEAN.replace("do_", "set_"), "--target-prefix"),
        (CLEAN.splitlines()[0], "no rows"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace("flow", "volts"), "2 columns are named 'volts'"),
        (CLEAN.replace("flow", ""), "column 4 has values but no name"),
        (CLEAN.replace("3e2", "high"), "line 3, column 'flow' holds 'high'.*--ignore"),
        (CLEAN.replace("2.25,1", "2.25,2"), "line 3, column 'do_valve' holds '2'"),
        (CLEAN.replace("2.25,1", "2.25,"), "line 3, column 'do_valve' is empty"),
        (CLEAN.replace("2.25", "2,25"), "line 3 has 7 cells"),
        (CLEAN.replace("3e2", '"1,3"'), "'1,3'.*decimal mark '.'"),
        (CLEAN.replace(",8\n", ',"8\n\n'), "line 3 opens a quote"),
        (CLEAN.replace("true_", '"true_'), "line 1 opens a quote"),
        (add_column("note", *"abcd\xe9").encode("latin-1"), "UTF-8"),
        ("x,do_a,End\n3,0,0\n1,1,1\n2,0,0\n", "'End' may mark episodes"),
        ("x,do_a,clip_id\n3,0,7\n1,1,7\n2,0,4\n0,0,4\n", "'clip_id' may label episodes"),
        ("x,do_a,reset\n3,0,1\n1,1,0\n2,0,1\n", "'reset' may mark episodes"),
        (add_column("trial", *"12222"), "different episodes.*--episode-column"),
        (add_column("done", *"01230"), "'done' holds '2'.*--sensors"),
        (add_column("True Airspeed", *"31415"), "'True Airspeed'.*--sensors"),
        (add_column("do_level", 3.1, 4.1, 5.9, 2.6, 5.3), "'do_level' holds '3.1'.*--sensors"),
        (add_column("load", "1 kg", "3 kg", "2 kg", "5 kg", "4 kg"), "'load'.*too many"),
        (CLEAN.replace("a,0.125", ",0.125"), "line 4, column 'episode' is empty"),
        (CLEAN.replace("b,1.75", "a,1.75"), "line 6.*'a' again.*--episode-column"),
        (add_column("step", 4, 3, 2, 1, 0), "line 3, column 'step'.*goes back"),
        ("x;do_a\n1,234;0\n12,500;1\n", "--decimal ,"),
        (",".join(f"do_{i}" for i in range(33)) + "\nnever read", "33 variables"),
    ],
)
def test_ambiguous_or_invalid_table_is_rejected_with_its_cause(tmp_path, text, message):
    with pytest.raises(DataError, match=f"rig.csv.*{message}"):
        open_text(tmp_path, text)


def test_options_resolve_ambiguity_but_cannot_make_truth_a_sensor(tmp_path):
    assert open_text(tmp_path, "x;do_a\n1,234;0\n12,500;1\n", decimal=",")[0][1].tolist() == [12.5]
    with pytest.raises(DataError, match="'true_valve' has another role"):
        open_text(tmp_path, CLEAN, sensors=["volts", "true_valve"])


def test_a_counter_of_any_name_is_no_sensor_but_a_temperature_is(tmp_path, caplog):
    rows = "".join(f"{i},{np.sin(i)},{i % 2}\n" for i in range(20_000))
    buffer = open_text(tmp_path, "sample,T,do_a\n" + rows)
    assert buffer.observation_names == ("T",) and "'sample' is a clock" in caplog.text
    np.testing.assert_array_equal(buffer[:][1][:, 0], np.sin(np.arange(1, 20_000)))


@pytest.mark.parametrize(
    "cells",
    [
        ("1.234,5", "-12,25"),
        ("1,234.5", "12.25-"),
        ("1\u00a0234,5", "−12,25"),
        ("1'234.5", "-12.25"),
    ],
)
def test_thousands_separators_are_read_where_the_decimal_mark_is_clear(tmp_path, cells):
    buffer = open_text(tmp_path, "x;do_a\n{};0\n{};1\n".format(*cells))
    assert buffer.frames(slice(None)).ravel().tolist() == [1234.5, -12.25]


def create_frame(row_count=60, **columns):
    """The sensor `x` identifies each row: it is the row's index, negated on odd rows."""
    index = np.arange(row_count)
    return pd.DataFrame({"x": index * (-1.0) ** index, "do_a": index % 2 == 0} | columns)


def list_transitions(buffer):
    before, after, _ = buffer[:]
    return abs(np.c_[before[:, 0], after[:, 0]]).astype(int).tolist()


@pytest.fixture(params=["frame", "csv", "xlsx", "parquet"])
def save_frame(request, tmp_path):
    def save(frame, index=True):
        if request.param == "frame":
            return frame
        path = tmp_path / f"rig.{request.param}"
        getattr(frame, f"to_{request.param.replace('xlsx', 'excel')}")(path, index=index)
        return path

    return save


JITTER = np.random.default_rng(0).uniform(-0.1, 0.1, 60)
CLOCKS = {
    "index": create_frame(),
    "datetime index": create_frame().set_axis(pd.date_range("2026-01-01", periods=60, freq="s")),
    "seconds with jitter": create_frame(time=np.arange(60) + JITTER),
    "period index": create_frame().set_axis(pd.period_range("2026-01", periods=60, freq="M")),
    "unrecognized name": create_frame(Zeit=np.arange(60) * 0.02),
    "day-first dates": create_frame(
        day=pd.date_range("2026-01-01", periods=60).strftime("%d.%m.%Y")
    ),
}


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("kept_rows", [np.delete(range(60), [7, 20, 21]), np.r_[0:10, 10:60:2]])
def test_no_transition_spans_a_gap_in_a_clock(save_frame, clock, kept_rows):
    frame = CLOCKS[clock].iloc[kept_rows]
    buffer = open_data(save_frame(frame if "index" in clock else frame.reset_index(drop=True)))
    assert buffer.observation_names == ("x",) and buffer.frame_count == len(kept_rows)
    assert list_transitions(buffer) == [[i, i + 1] for i in kept_rows if i + 1 in kept_rows]


@pytest.mark.parametrize("index", [False, True])
def test_no_transition_spans_an_empty_row(save_frame, index):
    buffer = open_data(save_frame(create_frame(6).drop(3).reindex(range(6)), index))
    assert list_transitions(buffer) == [[0, 1], [1, 2], [4, 5]]


def test_no_transition_spans_a_blank_line(tmp_path):
    buffer = open_text(tmp_path, "x,do_a\n0,0\n-1,1\n\n2,0\n-3,0\n")
    assert list_transitions(buffer) == [[0, 1], [2, 3]]


def test_first_row_without_numerals_is_no_row_of_units(tmp_path):
    text = "x,do_a,mode\nNA,FALSE,a\n-1,TRUE,a\n2,FALSE,b\n-3,TRUE,b\n"
    assert open_text(tmp_path, text).frame_count == 4


def assert_gaps_are_exact(times, name="time", missing_rows=(*range(30, 45), *range(170, 185))):
    frame = create_frame(len(times), **{name: times}).drop([*missing_rows])
    buffer, rows = open_data(frame.reset_index(drop=True)), {*frame.index}
    assert buffer.observation_names == ("x",)
    assert list_transitions(buffer) == [[i, i + 1] for i in frame.index if i + 1 in rows]


@pytest.mark.parametrize(
    ("time_format", "period", "convert"),
    [
        ("%Y%m%d", "D", int),
        ("%Y%m%d", "6h", float),
        ("%d%m%Y", "D", int),
        ("%Y%m", "MS", int),
        ("%Y%j", "D", int),
        ("%Y%m%d%H%M%S", "s", int),
        ("%Y%m%d%H%M%S%f", "250ms", lambda text: int(text[:-3])),
        ("%H%M", "min", int),
        ("%H%M%S.%f", "200ms", float),
        ("%y-%m-%d", "D", str),
        ("%m/%d/%y %I:%M %p", "h", str),
        ("%d.%m.%Y %H:%M:%S,%f", "20ms", str),
        ("%Y-%m-%d_%H-%M-%S", "s", str),
        ("%M:%S.%f", "10ms", str),
        ("%H:%M:%S", "300ms", str),
        ("%Y-%m-%d %H:%M:%S", "1300ms", str),
    ],
)
def test_clock_in_any_format_has_only_its_true_gaps(time_format, period, convert):
    times = pd.date_range("2025-12-31 23:59:50", periods=200, freq=period)
    assert_gaps_are_exact([*map(convert, times.strftime(time_format))])


@pytest.mark.parametrize("period", [0.3, 1, 1.13, 1.37, 1.667, 2.05, 2.5])
@pytest.mark.parametrize("tick", [0.01, 1 / 64])
def test_rounded_clock_has_only_its_true_gaps(period, tick):
    assert_gaps_are_exact(1.7e9 + tick * np.round(0.1 + period * np.arange(400)))


def test_rows_that_share_a_packets_time_have_no_gaps():
    sizes = np.random.default_rng(0).integers(1, 12, 50)
    assert_gaps_are_exact(np.repeat(0.01 * sizes.cumsum(), sizes), missing_rows=())


@pytest.mark.parametrize("seed", range(3))
def test_rows_missing_at_random_are_not_taken_for_rounding(seed):
    missing_rows = np.flatnonzero(np.random.default_rng(seed).random(300) < 0.1 * (1 + seed))
    assert_gaps_are_exact(0.1 * np.arange(300), missing_rows=missing_rows)


def test_periodically_skipped_tick_is_ambiguous_only_if_rounding_can_cause_it():
    rows, missing_rows = np.arange(100), range(3, 100, 4)
    with pytest.raises(DataError, match="every 3 rows: either it is rounded"):
        assert_gaps_are_exact(0.1 * rows, "time", missing_rows)
    assert_gaps_are_exact(0.02 * rows, "time", missing_rows)
    assert_gaps_are_exact(rows, "step", missing_rows)
    assert len(open_data(create_frame(100, time=0.1 * rows).drop(missing_rows))) == 50


def test_counter_is_not_read_as_minutes_and_seconds():
    assert_gaps_are_exact(np.arange(160), "step", range(60, 100))


def test_index_of_a_sorted_frame_is_no_clock_if_another_column_is(save_frame):
    frame = create_frame(step=range(60)).set_axis(np.random.default_rng(0).permutation(60))
    assert len(open_data(save_frame(frame))) == 59
    with pytest.raises(DataError, match="goes back"):
        open_data(save_frame(frame.drop(columns="step")))


@pytest.mark.parametrize(
    "columns",
    [
        {"done": np.arange(60) % 5 == 4},
        {"terminated": np.arange(60) % 10 == 4, "truncated": np.arange(60) % 10 == 9},
        {"end_of_episode": np.arange(60) % 5 == 4},
        {"TimeLimit.truncated": np.arange(60) % 10 == 4, "done_flag": np.arange(60) % 10 == 9},
        {"trial_count": np.arange(60) // 5, "sequence": np.arange(60)},
        {"is_first": np.arange(60) % 5 == 0},
        {"session": np.arange(60) // 30, "trial": np.arange(60) // 5 % 6},
        {"run": np.arange(60) // 5, "trial": np.arange(60)},
    ],
)
def test_usual_markers_give_the_episodes(columns):
    buffer = open_data(create_frame(**columns))
    assert buffer.observation_names == ("x",)
    assert list_transitions(buffer) == [[i, i + 1] for i in range(60) if i % 5 != 4]


@pytest.mark.parametrize(
    "labels", [range(12), [*"qwertyuiopas"], [1, 2, 3], [907, 12, 450], ["b2", "a1", "c3"]]
)
def test_unrecognized_labels_require_an_option(labels):
    frame = create_frame(Versuch=np.repeat(labels, 60 // len(labels)), do_a=0)
    with pytest.raises(DataError, match=r"'Versuch' may label episodes.*--episode-column"):
        open_data(frame)
    assert len(open_data(frame, episode_column="Versuch").episodes()) == len(labels)


@pytest.mark.parametrize(
    "columns",
    [
        {"setpoint": np.repeat([907, 12, 450], 20)},  # changes only when intervened on
        {"battery": 100 - np.arange(60) // 5},
        {"t_oven": np.maximum.accumulate(np.arange(60) * 0.1 + 5 * JITTER)},
    ],
)
def test_slow_sensor_is_neither_a_label_nor_a_clock(columns):
    buffer = open_data(create_frame(**columns))
    assert buffer.observation_names == ("x", *columns) and len(buffer) == 59


def test_cumulative_sensor_causes_no_gaps():
    assert len(open_data(create_frame(energy=np.exp(15 * JITTER).cumsum()))) == 59


def test_clock_of_any_name_may_not_restart_inside_an_episode():
    with pytest.raises(DataError, match=r"row 30, column 'Zeit'.*goes back"):
        open_data(create_frame(Zeit=np.arange(60) % 30 * 0.1))


def test_overnight_pause_in_times_of_day_is_a_gap():
    buffer = open_data(create_frame(4, time=["16:59:59", "17:00:00", "09:00:00", "09:00:01"]))
    assert list_transitions(buffer) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["run", "Run", "run", "idle.", "idle", "idle"], ["run"] * 3 + ["idle"] * 3),
        (["a", "A", "a", "a", "A", "A"], None),
        (["1", "2", "3", "1", "R", "2"], None),
        (["08:00", "16:00", "16:00", "08:00", "12:00", "08:00"], None),
    ],
)
def test_categories_may_include_numerals_and_ignore_the_case_of_words(cells, expected):
    buffer = open_data(create_frame(mode=cells * 10))
    indicators = pd.get_dummies(pd.DataFrame({"mode": (expected or cells) * 10}), prefix_sep="=")
    assert buffer.observation_names == ("x", *indicators)
    np.testing.assert_array_equal(buffer.frames(slice(None))[:, 1:], indicators)


def test_sensor_with_a_prefix_is_kept(caplog):
    frame = create_frame(DO_mg_L=8 + JITTER, true_a=JITTER, true_airspeed=JITTER)
    buffer = open_data(frame)
    assert (buffer.variable_names, buffer.observation_names) == (("a",), ("x", "DO_mg_L"))
    assert "'true_airspeed' is read as ground truth" in caplog.text
    np.testing.assert_array_equal(open_data(frame, sensors="true_airspeed")[:][1][:, 0], JITTER[1:])


def test_text_column_is_a_one_hot_sensor(save_frame):
    buffer = open_data(save_frame(create_frame(mode=["run", "none", " idle"] * 20)))
    assert buffer.observation_names == ("x", "mode=idle", "mode=none", "mode=run")
    np.testing.assert_array_equal(buffer.frames(slice(None))[:, 1:], [*np.eye(3)[::-1]] * 20)


def test_action_columns_are_sensors_beside_targets_unless_requested():
    frame = create_frame(action_push=JITTER)
    assert open_data(frame).observation_names == ("x", "action_push")
    for buffer in (open_data(frame, actions=True), open_data(frame.drop(columns="do_a"))):
        assert buffer.observation_names == ("x",)
        np.testing.assert_array_equal(buffer.actions()[:, 0], JITTER[1:])


def test_workbook_with_two_tables_requires_a_sheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "rig.xlsx") as writer:
        for row_count in (5, 9):
            create_frame(row_count).to_excel(writer, sheet_name=f"s{row_count}", startrow=2)
    with pytest.raises(DataError, match="--sheet"):
        open_data(tmp_path / "rig.xlsx")
    assert open_data(tmp_path / "rig.xlsx", sheet="s9").frame_count == 9


def test_row_limit_is_exact_and_precedes_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr("icitris_learn.readers.table_files.MAX_FRAMES", 5)
    assert_is_clean(open_text(tmp_path, "A title\n" + CLEAN))
    with pytest.raises(DataError, match="limit of 5 rows"):
        open_text(tmp_path, CLEAN + "not a row\n")


def test_check_prints_column_roles_episodes_and_gaps(tmp_path, capsys):
    frame = create_frame(trial=np.arange(60) // 20, mode=["a", "b"] * 30, true_a=0)
    frame.drop(7).to_csv(path := tmp_path / "rig.csv")
    main(["check", str(path), "--json"])
    result = json.loads(capsys.readouterr().out)
    assert (result["episodes"], result["gaps"], result["transitions"]) == (3, 1, 55)
    assert result["columns"] == {
        "Unnamed: 0": "clock or index",
        "x": "sensor",
        "do_a": "target",
        "trial": "episode label",
        "mode": "sensor, categorical: 'a', 'b'",
        "true_a": "ground truth",
    }
    main(["check", str(path)])
    output = " ".join(capsys.readouterr().out.split())
    assert "trial episode label" in output and "Episodes: 3. Gaps inside episodes: 1." in output


def test_reading_does_not_import_torch(tmp_path):
    (tmp_path / "rig.csv").write_text(CLEAN)
    code = "import sys, icitris_learn as il; il.open_data(sys.argv[1], stack=2)[:]; "
    code += "sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "rig.csv"], check=True)


@pytest.mark.training
def test_a_table_trains_and_is_scored_against_its_true_columns(tmp_path, capsys):
    rng = np.random.default_rng(0)
    targets, state = rng.random((4000, 2)) < 0.2, np.zeros((4000, 2))
    for t, noise in enumerate(rng.normal(size=(3999, 2)), 1):
        state[t] = np.where(targets[t], noise, 0.9 * state[t - 1] + 0.2 * noise)
    columns = np.c_[state @ [[1, 900], [-1, 500]], targets, state[:, ::-1]]
    table, run = str(tmp_path / "rig.csv"), str(tmp_path / "run")
    header = "a,b,do_<script>,do_=1+1,true_=1+1,true_<script>"
    np.savetxt(table, columns, "%g", ",", header=header, comments="")
    assert main(["train", table, "--out", run, "--effort", "0.15"]) == 0
    assert main(["evaluate", run, table]) == 0
    assert "no true graphs" in capsys.readouterr().out
    assert main(["evaluate", run, table, "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert metrics["variable_names"] == ["<script>", "=1+1"]
    assert metrics["r2_diag"] > 0.9 and metrics["r2_sep"] < 0.1
    assert metrics["shd_instant"] is None and not metrics["independent_factors"]
    swapped = str(tmp_path / "swapped.csv")
    header = header.replace("a,b", "b,a")
    np.savetxt(swapped, columns[:, [1, 0, 2, 3, 4, 5]], "%g", ",", header=header, comments="")
    assert main(["evaluate", run, swapped, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == metrics
    assert main(["evaluate", run, table, "--ignore", "true_=1+1"]) == 2
    assert "=1+1 has no ground-truth column" in capsys.readouterr().err
