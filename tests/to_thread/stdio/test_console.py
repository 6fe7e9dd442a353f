"""A Windows console, whose keys the test presses through the console's own API."""

import subprocess
import sys

import pytest

from ..streams.tools import program, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "win32", reason="needs a Windows console"),
]

SETUP = """
import ctypes, msvcrt, struct
sys.stdin = open("CONIN$", "r+b", 0)  # writable, so that keys can be put in
handle = ctypes.c_void_p(msvcrt.get_osfhandle(sys.stdin.fileno()))
keyboard, sys.stdin = sys.stdin, open("CONIN$", encoding="utf-8")
kernel32 = ctypes.windll.kernel32

def press(keys):
    for key in keys:
        record = struct.pack("HxxiHHHHI", 1, 1, 1, ord(key.upper()), 0, ord(key), 0)
        assert kernel32.WriteConsoleInputW(handle, record, 1, bytes(4))

async def until_taken():
    waiting = ctypes.c_ulong(1)
    while waiting.value:
        await trio.sleep(0.01)
        assert kernel32.GetNumberOfConsoleInputEvents(handle, ctypes.byref(waiting))

async def time_out():
    while not any("stdin" in call.name for call in to_thread.abandoned_calls()):
        with trio.move_on_after(0.05):
            await to_thread.input()
"""

STALE = {
    "typed ahead": "press('y\\r')",
    "half typed ahead": "press('y')",
    "no answer": "await time_out()",
    "a late answer": "await time_out(); press('y\\ry\\r')",
    "half a late answer": "await time_out(); press('y'); await until_taken()",
}


@pytest.mark.parametrize("kind", STALE)
def test_a_stale_yes_answers_no_question(kind):
    body = f"""
{STALE[kind]}
to_thread.stdin().discard_pending()
press("n\\r")
print(await to_thread.input(), end="")
"""
    done = run(program(SETUP + body), creationflags=subprocess.CREATE_NO_WINDOW)
    assert (done.stdout, done.stderr) == (b"n", b"")
