"""Runs every ``python`` block in the README and the manual, each as its own program.

A ``text`` block directly after one is its output, where ``...`` stands for anything.
A block that defines ``test_`` functions runs under pytest, and must pass unless its
output shows the failure. The tutorial builds one program, so each of its blocks runs
after those before it.
"""

import doctest
import re

import pytest

from .helpers import ROOT, run_python

BLOCK = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)


def examples():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text(encoding="utf-8")
        code = ""
        for block in BLOCK.finditer(text):
            code = (code if page.name == "tutorial.md" else "") + block["code"]
            line = text.count("\n", 0, block.start()) + 1
            yield pytest.param(code, block["output"], id=f"{page.name}:{line}")


@pytest.mark.slow
@pytest.mark.parametrize(("code", "output"), list(examples()))
def test_example(code, output, tmp_path):
    if re.search(r"^(async )?def test_", code, re.MULTILINE):
        (tmp_path / "test_example.py").write_text(code, encoding="utf-8")
        command = ["-m", "pytest", "-q", "-p", "no:anyio", "-o", "trio_mode=true"]
        status = 1 if output and "failed" in output else 0
    else:
        (tmp_path / "example.py").write_text(code, encoding="utf-8")
        command, status = ["example.py"], 0
    done = run_python(*command, cwd=tmp_path, input="")
    assert (done.returncode, done.stderr) == (status, ""), done.stdout
    if output is not None:
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(output, done.stdout, flags), (
            done.stdout
        )
