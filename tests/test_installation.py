"""The package works when installed from a wheel or from git, away from its source."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def install_package(source, directory):
    """Install `source` in `directory`, and return the relative paths of the package's files."""
    run_command(*PIP, "install", *OFFLINE, "--no-compile", "--target", directory, source)
    return {p.relative_to(directory) for p in directory.glob("gameopt*/**/*") if p.is_file()}


def copy_kernel_caches(site):
    """Reuse the checkout's machine code, which numba loads only for identical source files."""
    for package in (ROOT / "gameopt", *ROOT.glob("plugins/gameopt_*")):
        for path in package.rglob("__pycache__/*.nb[ci]"):
            if (target := site / path.relative_to(package.parent)).parents[1].exists():
                target.parent.mkdir(exist_ok=True)
                shutil.copy(path, target)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_command(*PIP, "wheel", *OFFLINE, "--wheel-dir", directory, ROOT)
    return next(directory.glob("*.whl"))


def test_a_wheel_runs_the_demo(wheel, tmp_path):
    install_package(wheel, site := tmp_path / "site")
    copy_kernel_caches(site)
    # -S skips .pth files, and with them any editable install of the checkout.
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    command = sys.executable, "-S", site / "bin" / "gameopt", "demo"
    assert "TRAFIX" in run_command(*command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
    assert len(list(tmp_path.glob("*.png"))) == 1


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="needs git")
def test_git_installs_the_same_files(wheel, tmp_path):
    expected = install_package(wheel, tmp_path / "wheel")
    assert install_package(f"git+{ROOT.as_uri()}", tmp_path / "git") == expected
