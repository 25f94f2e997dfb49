"""The examples in the README and the docs run, their links lead somewhere, and the reference matches the code."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OWN_LAYER = ROOT / "docs" / "own-layer.md"  # which is quick, and has a test of its own


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page != OWN_LAYER], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if page.name == "serve-search.md":  # a guide whose Python opens what its commands wrote
        shutil.copytree(ROOT / "examples", tmp_path / "examples")
        for command in examples(page, "sh"):
            subprocess.run([sys.executable, "-m", *shlex.split(command)], cwd=tmp_path, check=True)
    script = tmp_path / "example.py"
    script.write_text("\n".join(examples(page)))
    run = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]


def test_the_guide_for_a_layer_of_ones_own_runs_and_its_models_learn(tmp_path, monkeypatch, capsys):
    pytest.importorskip("mlx.core")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(OWN_LAYER)), {"__name__": __name__})
    printed = re.findall(r"(\d) heads, ([\d.]+)% right", capsys.readouterr().out)
    assert [heads for heads, _ in printed] == list("844844")
    assert all(float(printed[row][1]) > 95 for row in (0, 2, 3, 5))
    assert len(list(tmp_path.glob("*.html"))) == 2


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"`[^`\n]*`", "code", prose_of(page))
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_the_reference_has_the_signatures_and_flags_of_the_code():
    _, start, rest = reference.PAGE.read_text().partition(reference.START)
    assert start + rest == reference.generated(), "run python -m tests.reference"


def test_the_files_that_the_architecture_page_names_exist():
    homes = [ROOT / name for name in ("src", "csrc", "tests", "benchmarks")]
    present = {f"/{path.relative_to(ROOT).as_posix()}" for home in homes for path in home.rglob("*")}
    named = re.findall(r"`([\w/]+(?:\.py|\.h|\.cpp|/))`", prose_of(ROOT / "docs" / "architecture.md"))
    assert named
    assert not [name for name in named if not any(path.endswith(f"/{name.rstrip('/')}") for path in present)]
