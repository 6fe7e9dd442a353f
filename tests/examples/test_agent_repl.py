import os
import signal
import socket
import sys

import pytest

from tests.helpers import PATIENCE, ROOT, posix_only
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


@posix_only
def test_the_model_gets_the_output_of_an_approved_command(tmp_path):
    with Terminal([*REPL, 1000]) as terminal:
        terminal.type("run sleep 150 & echo out; echo err >&2; exit 3\n")
        terminal.expect("or say why not] ")
        terminal.type("y\n")
        terminal.expect("OUT ERR (STATUS 3) [done]\n> ")
        terminal.type(f"run touch {tmp_path}/file\nnot now\n")
        terminal.expect("(REFUSED: NOT NOW) [done]\n> ")
        assert os.listdir(tmp_path) == []


@posix_only
@pytest.mark.parametrize("stop", ["Ctrl-C", "SIGTERM", "SIGHUP"])
def test_a_stop_leaves_no_process_of_a_pipeline(stop, tmp_path):
    # Both programs hold the FIFO open, so it ends when both have gone.
    os.mkfifo(fifo := tmp_path / "fifo")
    with Terminal([*REPL, 1000]) as terminal:
        terminal.type(f"run exec 3>{fifo}; sleep 150 | (echo ready >&3; cat)\ny\n")
        with open(fifo, "rb", buffering=0) as witness:
            assert witness.readline() == b"ready\n"
            if stop == "Ctrl-C":
                terminal.type("\3")
                terminal.expect("[interrupted]\n> ")
            else:
                terminal.process.send_signal(getattr(signal, stop))
                assert terminal.finish()[0] == 0
            os.set_blocking(witness.fileno(), False)
            assert witness.read(1) == b""


@posix_only
def test_the_blocking_tool_answers_and_ctrl_c_closes_its_connection():
    def ask_for_a_fetch():
        terminal.type(f"fetch http://127.0.0.1:{listener.getsockname()[1]}\n")
        connection, _ = listener.accept()
        connection.settimeout(PATIENCE)
        assert connection.recv(9999).startswith(b"GET / ")
        return connection

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        Terminal([*REPL, 1000]) as terminal,
    ):
        listener.settimeout(PATIENCE)
        with ask_for_a_fetch() as connection:
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\nsome page")
        terminal.expect("SOME PAGE [done]\n> ")
        with ask_for_a_fetch() as connection:
            terminal.type("\3")
            terminal.expect("[interrupted]\n> ")
            assert connection.recv(1) == b""
        terminal.type("fetch nonsense\n")
        terminal.expect("(FAILED: VALUEERROR(")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a terminal that cuts lines")
def test_a_paste_that_the_terminal_cuts_is_refused():
    with Terminal([*REPL, 1000]) as terminal:
        terminal.expect("> ")
        terminal.type("x" * 5000 + "\nnext\n")
        terminal.expect("[line ignored: ")
        terminal.expect("NEXT [done]\n")


def test_on_a_pipe():
    done = run([*REPL, "1000"], input="a b\nc", text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "> A B [done]\n> C [done]\n> [bye]\n"
