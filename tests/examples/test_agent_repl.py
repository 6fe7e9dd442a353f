import sys

import pytest

from tests.helpers import ROOT, posix_only
from tests.to_thread.streams.tools import Terminal, run

pytestmark = pytest.mark.slow

REPL = [sys.executable, "-W", "error", ROOT / "docs" / "examples" / "agent_repl.py"]


@posix_only
def test_ctrl_c_stops_the_turn_and_not_the_program():
    with Terminal([*REPL, 1000]) as terminal:
        terminal.expect("> ")
        terminal.type("one hang never\n")
        terminal.expect("ONE ")
        terminal.type("\3")
        terminal.expect("[interrupted]\n> ")
        terminal.type("\3")
        terminal.expect("[Ctrl-D quits]\n> ")
        terminal.type("two\n")
        terminal.expect("TWO [done]\n> ")
        terminal.type("\4")
        assert terminal.finish() == (0, "[bye]\n")
        assert "NEVER" not in terminal.screen
        assert terminal.mode_unchanged()


@posix_only
def test_lines_typed_during_a_turn_survive_ctrl_c():
    with Terminal([*REPL, 1000]) as terminal:
        terminal.expect("> ")
        terminal.type("a b c hang\nfirst\nsecond\n")
        terminal.expect("A B C ")
        terminal.wait_until_read()
        terminal.type("\3")
        terminal.expect("[interrupted]\n> FIRST [done]\n> SECOND [done]\n")


@posix_only
def test_a_stall_is_reported_as_one_and_a_half_typed_line_survives_it():
    with Terminal([*REPL, 2]) as terminal:
        terminal.expect("> ")
        terminal.type("hang\nhalf")
        terminal.expect("[stalled: no reply for 2 s]\n> ")
        terminal.type("way\n")
        terminal.expect("HALFWAY [done]\n")


def test_on_a_pipe():
    done = run([*REPL, "1000"], input="a b\nc", text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "> A B [done]\n> C [done]\n> [bye]\n"
