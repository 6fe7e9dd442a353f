"""What a long search shows on a terminal, and what Ctrl-C prints."""

import os
import re
import select
import signal
import subprocess
import sys

import pytest
import trio

from trio_abandon.testing import sweep_cancellation
from trio_abandon.testing._sweep import _search

from ...helpers import PATIENCE, posix_only

ENDLESS = """
import signal, pytest, trio
from trio_abandon.testing import sweep_cancellation

signal.signal(signal.SIGINT, signal.default_int_handler)
OPTIONS = {"depth": 9, "max_points": 10**9}

async def work():
    for _ in range(4):
        await trio.sleep(1)

@pytest.mark.sweep(**OPTIONS)
async def test_endless(trial):
    with trial.cancellable():
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(work)

if __name__ == "__main__":
    sweep_cancellation(test_endless, **OPTIONS)
"""


def read_until(terminal, pattern):
    text = ""
    while not re.search(pattern, text):
        assert select.select([terminal], [], [], PATIENCE)[0], text
        text += os.read(terminal, 4096).decode()
    return text


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("command", [[], ["-m", "pytest", "-p", "no:anyio"]])
def test_progress_and_ctrl_c_on_a_terminal(command, tmp_path):
    (tmp_path / "test_endless.py").write_text(ENDLESS)
    terminal, other_end = os.openpty()
    argv = [sys.executable, *command, "test_endless.py"]
    child = subprocess.Popen(argv, cwd=tmp_path, stdout=other_end, stderr=other_end)
    try:
        read_until(terminal, r"Sweeping: [\d,]+ runs, now at depth 2 of 9")
        child.send_signal(signal.SIGINT)
        text = read_until(terminal, "KeyboardInterrupt")
        assert child.wait(PATIENCE) != 0
    finally:
        child.kill()
        child.wait()
        os.close(terminal)
        os.close(other_end)
    covered = r"all with up to \d deviations?(, and only some with \d)?"
    assert re.search(f"interrupted. No bug in \\d+ runs: {covered}", text), text


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_only_for_a_terminal_and_is_erased(
    is_terminal, monkeypatch, capsys
):
    async def scenario(trial):
        with trial.cancellable():
            await trio.sleep(1)

    monkeypatch.setattr(_search, "PROGRESS_AFTER", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    sweep_cancellation(scenario)
    text = capsys.readouterr().err
    if is_terminal:
        assert text.startswith("Sweeping: 1 runs, now at depth 1 of 1")
        assert re.search("\b+ +\b+$", text)
    else:
        assert text == ""
