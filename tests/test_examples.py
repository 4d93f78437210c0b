"""The README's example and the scripts, run in subprocesses."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

ROOT = Path(__file__).parents[1]
DEMO = ROOT / "models" / "state_of_the_union.py"
SCRIPTS = sorted({*ROOT.glob("models/*.py"), *ROOT.glob("inference/*.py")} - {DEMO})
MANUAL_SCRIPTS = {"dated_texts", "recordings", "random_effects"}
PAGES = sorted(ROOT.glob("docs/*.md"))


def extract_code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.fixture
def run_python(tmp_path, monkeypatch):
    """A function that runs Python on this checkout in an empty directory and returns its stdout."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run_subprocess(*arguments):
        result = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_subprocess


def test_readme_example(run_python):
    stdout = run_python("-c", extract_code(ROOT / "README.md"))
    assert "num_components" in stdout
    assert "goal" in stdout


@pytest.mark.long
def test_demo(run_python, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # ArviZ 0.23 records there that it has warned today
    stdout = run_python("-W", "error::FutureWarning", DEMO, "--quick")
    for expected in ("Peters", "people", "r_hat"):
        assert expected in stdout
    assert imread(tmp_path / "output" / "state_of_the_union.png").std() > 0


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(script, marks=pytest.mark.manual if script.stem in MANUAL_SCRIPTS else pytest.mark.long)
        for script in SCRIPTS
    ],
    ids=lambda script: script.stem,
)
def test_script(script, run_python, tmp_path):
    stdout = run_python(script, "--quick")
    assert stdout.strip()
    for figure_path in re.findall("Saved (.*)", stdout):
        assert imread(tmp_path / figure_path).std() > 0


@pytest.mark.manual
@pytest.mark.parametrize("page", [page for page in PAGES if extract_code(page)], ids=lambda page: page.stem)
def test_documentation_code_runs(page, run_python):
    run_python("-c", extract_code(page))
