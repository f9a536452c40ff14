"""The manual's Python examples run, its commands parse and its links resolve."""

import functools
import re
import runpy
import shlex
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import gymnasium
import pytest

import icitris_learn
from icitris_learn.api import print_verdicts
from icitris_learn.causal.methods import METHODS
from icitris_learn.cli import main as cli

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", *sorted(str(p.relative_to(ROOT)) for p in ROOT.glob("docs/**/*.md"))]
EXPECTED_OUTPUTS = {
    "README.md": "run/model.json",
    "docs/environments.md": "pinball.gif",
    "docs/extending.md": "lamps-run/model.json",
    "docs/learning.md": "run/model.json",
    "docs/online.md": "learner.safetensors",
    "docs/research.md": "citris/model.json",
    "docs/rl.md": "agent.zip",
    "docs/own-data.md": "rig-run/model.json",
    "docs/recording.md": "both/buffer.json",
    "docs/trust.md": "report.html",
    "docs/tutorial.md": "pendulum.html",
}


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.training
@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_blocks(page, "python")])
def test_python_examples_run(page, tmp_path, monkeypatch):
    fit = icitris_learn.fit
    monkeypatch.setattr(
        icitris_learn, "fit", lambda *args, **options: fit(*args, **options | {"effort": 0.02})
    )
    monkeypatch.setattr("icitris_learn.online.learner.get_round_effort", lambda *_: 0.02)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    with mock.patch.dict(METHODS), mock.patch.dict(gymnasium.registry):
        code = "\n".join(extract_code_blocks(page, "python"))
        exec(code.replace("range(20_000)", "range(600)"), vars(module))  # Pendulum's steps
    assert (tmp_path / EXPECTED_OUTPUTS[page]).exists()


def test_shell_commands_parse(monkeypatch):
    called = []
    stubs = [functools.wraps(c)(lambda *_, **__: called.append(1)) for c in cli.COMMANDS]
    monkeypatch.setattr(cli, "COMMANDS", stubs)
    text = "".join(block for page in PAGES for block in extract_code_blocks(page, "sh")).replace(
        "\\\n", ""
    )
    lines = re.findall(r"(?:^|&& )icitris ([^&#\n]*)", text, re.MULTILINE)
    assert {cli.main(shlex.split(line)) for line in lines} == {0} and len(called) == len(lines)


@pytest.mark.parametrize("page", PAGES)
def test_links_and_scripts_exist(page):
    path = ROOT / page
    text = path.read_text("utf-8")
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = path.parent / name if name else path
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", line).replace(" ", "-") for line in headings]
    assert not [name for name in re.findall(r"scripts/\w+\.py", text) if not (ROOT / name).exists()]


def test_api_reference_is_up_to_date(monkeypatch):
    monkeypatch.setitem(icitris_learn.fit.__kwdefaults__, "on_verdicts", print_verdicts)  # conftest
    script = runpy.run_path(str(ROOT / "scripts/make_reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["format_page"](), (
        "run scripts/make_reference.py"
    )
