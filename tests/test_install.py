"""As a new user: a new environment, outside the checkout."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def wheel(folder):
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT]
    subprocess.run(command, check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs_in_a_new_environment(source, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)

    def run(program, *arguments):
        command = [tmp_path / "env/bin" / program, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    installed = run("pip", "install", "--no-compile", source(tmp_path))
    assert installed.returncode == 0, installed.stderr
    assert "licenses/LICENSE" in run("pip", "show", "--files", "phaseguard").stdout
    demo = run("phaseguard", "demo", "--json")
    assert demo.returncode == 0, demo.stderr
    collapsed, held = json.loads(demo.stdout)["runs"].values()
    assert collapsed["verdict"] == "catastrophic-overfitting"
    assert held["best"]["robust_accuracy"] > 0.55
    lacking = run("phaseguard", "evaluate", "runs/demo/auto", "--attack", "autoattack")
    assert lacking.returncode == 2 and lacking.stderr.endswith("pip install pyautoattack\n")
