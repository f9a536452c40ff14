import csv
import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest

import icitris_learn
from icitris_learn import DataError
from icitris_learn.cli.main import main
from icitris_learn.diagnostics.report.headline import list_outcomes
from icitris_learn.diagnostics.report.svg import create_plot
from icitris_learn.diagnostics.report.traversal import find_path

VARIABLES, SENSORS = ["<script>", '"quoted"'], ["$x$", "=1+1", "<b>&amp;"]


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def write_table(path, columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


@pytest.fixture(scope="module")
def columns():
    rng = np.random.default_rng(0)
    targets, state = rng.random((3000, 2)) < 0.2, np.zeros((3000, 2))
    for t, noise in enumerate(rng.normal(size=(2999, 2)), 1):
        state[t] = np.where(targets[t], noise, 0.9 * state[t - 1] + 0.2 * noise)
    names = [*SENSORS, *(prefix + name for prefix in ("do_", "true_") for name in VARIABLES)]
    values = np.c_[state @ [[1, 900, 2], [-1, 500, 0]], targets, state]
    return dict(zip(names, values.T.tolist(), strict=True))


@pytest.fixture(scope="module")
def sensor_directory(columns, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sensors")
    table = write_table(directory / "sensors.csv", columns)
    icitris_learn.fit(table, out=directory / "run", effort=0.05, progress=False)
    return directory


@pytest.mark.training
def test_image_report_is_complete_and_self_contained(run, voronoi, tmp_path, capsys):
    report_path, dot = tmp_path / "new/page.html", tmp_path / "graphs.dot"
    arguments = "report", run, "--out", report_path, "--data", voronoi, "--dot", dot, "--json"
    assert main([*map(str, arguments)]) == 0
    result, page = json.loads(capsys.readouterr().out), ParsedPage(report_path)
    images = [link for link in page.links if not link.startswith("#")]
    assert len(images) == 3 * 10 + 2 * 10
    assert all(link.startswith("data:image/png") for link in images)
    assert not page.tags & {"script", "link"} and "svg" in page.tags
    assert "Trusted: 3 of 3" in page.text and "0 instantaneous, 0 temporal" in page.text
    assert dot.read_text().count("->") == len(result["edges"])


@pytest.mark.training
def test_names_are_escaped_and_restarts_locate_their_data(sensor_directory, tmp_path):
    verdicts = icitris_learn.report(sensor_directory / "run", tmp_path / "page.html", restarts=1)
    page = ParsedPage(tmp_path / "page.html")
    assert "script" not in page.tags and "Agreement" in page.text
    assert all(name in page.text for name in VARIABLES + SENSORS)
    assert min(variable.agreement for variable in verdicts.variables) > 0.8


@pytest.mark.training
def test_report_states_missing_ground_truth(sensor_directory, columns, tmp_path):
    sensor_columns = {
        name: values for name, values in columns.items() if not name.startswith("true_")
    }
    icitris_learn.report(
        sensor_directory / "run",
        tmp_path / "page.html",
        write_table(tmp_path / "a.csv", sensor_columns),
    )
    text = ParsedPage(tmp_path / "page.html").text
    assert "There are no true scores: a.csv" in text and "sensors.csv" in text
    assert "icitris-enco" in text and "effort=0.05" in text and "cycle penalty" in text
    assert tmp_path.parent.name not in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.training
def test_each_failed_test_appears_in_the_headline(sensor_directory):
    model = replace(
        icitris_learn.load(sensor_directory / "run"), instant_strengths=np.array([[0, 1], [0, 0]])
    )
    verdicts = icitris_learn.judge(sensor_directory / "run")
    verdicts = replace(
        verdicts,
        variables=tuple(replace(each, status="trusted") for each in verdicts.variables),
        edges=(),
        unassigned=replace(verdicts.unassigned, parents=()),
        discriminator_accuracy=0.5,
        predictability=np.array([[np.nan, 0.8], [0, np.nan]]),  # a child predicts its parent
    )

    def list_failures(r2=1.0, **changes):
        outcomes = list_outcomes(model, replace(verdicts, **changes), r2, None)
        return [outcome.title for outcome in outcomes if not outcome.passed]

    assert list_failures() == []
    assert list_failures(r2=0.3) == ["Reconstructions"]
    assert list_failures(discriminator_accuracy=0.9) == ["Discriminator"]
    assert list_failures(predictability=verdicts.predictability.T) == ["Block predictions"]
    assert list_failures(edges=[SimpleNamespace(confidence=0.6)]) == ["Edges"]


@pytest.mark.parametrize(("span", "is_closed"), [(2 * np.pi, True), (1.7 * np.pi, False)])
def test_traversal_follows_a_folded_curve_in_order(span, is_closed):
    rng = np.random.default_rng(0)
    angles = span * rng.beta(1, 1.5 - is_closed / 4, 3000)
    values = np.c_[np.cos(angles), np.sin(angles), np.cos(2 * angles)]
    path = find_path(values + 0.03 * rng.normal(size=values.shape), 9)
    steps = np.diff(np.unwrap(np.arctan2(path.values[:, 1], path.values[:, 0])))
    assert path.is_closed == is_closed
    np.testing.assert_allclose(steps * np.sign(steps[0]), span / (8 + is_closed), atol=0.4)


def test_traversal_visits_each_category_and_is_open_on_a_plane():
    rng = np.random.default_rng(0)
    path = find_path(np.eye(3)[rng.integers(3, size=500)], 9)
    assert not path.is_closed and set(path.values.argmax(1)) == {0, 1, 2}
    assert not find_path(rng.random((2000, 2)), 9).is_closed
    assert find_path(np.ones((50, 1)), 9).values.shape == (9, 1)


def test_plot_ticks_are_round_and_enclose_the_lines():
    plot = create_plot([100, 200], {"total": [3.7, -0.5]})
    assert plot.x_ticks == [(0, "0"), (50, "50"), (100, "100"), (150, "150"), (200, "200")]
    assert [label for _, label in plot.y_ticks] == ["-2", "0", "2", "4"]
    assert plot.lines == {"total": "100.0,5.0 200.0,75.0"}


@pytest.mark.training
def test_report_requires_overwrite_for_existing_files(sensor_directory, tmp_path, capsys):
    (report_path := tmp_path / "page.html").write_text("mine")
    arguments = ["report", str(sensor_directory / "run"), "--out"]
    assert main([*arguments, str(report_path)]) == 2
    assert main([*arguments, str(tmp_path / "new.html"), "--dot", str(report_path)]) == 2
    assert report_path.read_text() == "mine" and "--overwrite" in capsys.readouterr().err
    assert main([*arguments, str(report_path), "--overwrite"]) == 0
    assert "Verdicts" in report_path.read_text("utf-8")


@pytest.mark.training
def test_graphs_export_with_their_names_and_strengths(run):
    names = '"quoted"', "a\\n&lt;", "<script>"
    model = replace(icitris_learn.load(run), variable_names=names)
    graph = icitris_learn.to_networkx(model)
    assert list(graph) == list(names)
    i, j = np.argwhere(model.instant_graph)[0]
    assert graph.edges[names[i], names[j], "instant"]["strength"] == model.instant_strengths[i, j]
    assert len(graph.edges) == model.instant_graph.sum() + model.temporal_graph.sum()
    labels = re.findall(r'^  \d \[label="(.*)"\];', icitris_learn.to_dot(model), re.MULTILINE)
    assert labels == [r"\"quoted\"", r"a\\n&amp;lt;", "<script>"]


@pytest.mark.training
def test_evaluate_matches_sensors_by_name(sensor_directory, columns, tmp_path):
    model = icitris_learn.load(sensor_directory / "run")
    assert model.observation_names == tuple(SENSORS)
    reordered = write_table(tmp_path / "reordered.csv", dict(reversed(columns.items())))
    scores = (
        icitris_learn.evaluate(model, table).r2
        for table in (sensor_directory / "sensors.csv", reordered)
    )
    np.testing.assert_allclose(*scores, atol=0.02)
    renamed = {name.replace("$x$", "y"): values for name, values in columns.items()}
    with pytest.raises(DataError, match=r"lack the columns \['\$x\$'\]"):
        icitris_learn.evaluate(model, write_table(tmp_path / "renamed.csv", renamed))


@pytest.mark.training
def test_model_stores_its_stack_size(sensor_directory, tmp_path):
    icitris_learn.fit(
        sensor_directory / "sensors.csv", stack=2, out=tmp_path / "run", effort=0.02, progress=False
    )
    assert icitris_learn.load(tmp_path / "run").stack == 2
    icitris_learn.report(tmp_path / "run", tmp_path / "page.html", sensor_directory / "sensors.csv")
    text = ParsedPage(tmp_path / "page.html").text
    assert "$x$" in text and "R² diag" in text
