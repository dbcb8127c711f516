"""The docs' Python is run, and so are their commands, or else checked to exist where they need another host."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas
import pytest

from tests import tiny_model
from tests.support import ROOT, write_rows
from triton_shard.cli import main

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_MORE = re.compile(r"MODEL|https://|multifile|cache remove|--format openai|--sample")


def blocks(language, pages=PAGES):
    return [
        (page.name, code)
        for page in pages
        for code in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    ]


def commands(pages=PAGES):
    lines = (line for _, code in blocks("sh", pages) for line in code.replace("\\\n", "").splitlines())
    return [line for line in lines if line.startswith("triton-shard ")]


@pytest.mark.model
@pytest.mark.parametrize(("page", "code"), blocks("python"), ids=lambda text: text[:24])
def test_each_python_example_runs(page, code, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "example.py").write_text(code)
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.model
def test_the_commands_that_need_only_this_host_run(tmp_path):
    shutil.copy(ROOT / "examples/reviews.csv", tmp_path)
    pandas.DataFrame({"prompt": [f"{number} + 1 =" for number in range(22)]}).to_parquet(tmp_path / "corpus.parquet")
    (tmp_path / "data.csv").write_text("language,Source (en)\nFrench,Hello\n")
    write_rows(tmp_path / "corpus/a.jsonl", {"text": "Some text."})
    tiny_model.write_model(tmp_path / "checkpoint")
    pages = [page for page in PAGES if page.name != "cluster.md" and page.parent.name != "examples"]
    script = "\n".join(line for line in commands(pages) if not NEEDS_MORE.search(line))
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TRITON_SHARD_MAX_TOKENS": "4"}
    done = subprocess.run(["bash", "-exc", script], cwd=tmp_path, env=os.environ | environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert len(pandas.read_parquet(tmp_path / "all.parquet")) == 22 and (tmp_path / "labelled.csv").exists()


@pytest.mark.quick
def test_every_command_and_flag_that_the_docs_give_exists():
    for line in commands():
        command, words = main, shlex.split(line, comments=True)[1:]
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = set(itertools.chain.from_iterable(parameter.opts for parameter in command.params))
        assert {word for word in words if word.startswith("-")} <= flags, line


@pytest.mark.quick
def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), (page, path)
            if heading:
                titles = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles], page
