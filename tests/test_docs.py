"""Every example in the README and the manual runs."""

import os
import re
import shlex
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from gameopt.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GAMEOPT_DATA", raising=False)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    with torch.random.fork_rng():
        for block in BLOCK.finditer(text):
            language, code = block.groups()
            if language == "python":
                padding = "\n" * text.count("\n", 0, block.start(2))  # Tracebacks name the line.
                exec(compile(padding + code, page, "exec"), namespace)
                continue
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("gameopt "):
                    result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:])
                    assert result.exit_code == 0, f"{line}\n{result.output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not os.path.exists(page.parent / target)] == []
