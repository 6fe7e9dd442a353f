"""Small tools that tests in several folders share."""

import ctypes
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import trio

ROOT = Path(__file__).parent.parent

#: Real seconds that a test waits for something that should happen at once.
PATIENCE = 30

HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
IS_WINE = sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version")

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
needs_resets = pytest.mark.skipif(IS_WINE, reason="Wine shows a reset as a clean end")


class Problems(Exception):
    """False when empty, like many errors that collect others."""

    def __len__(self):
        return 0


def run_python(*args, **options):
    """Run a fresh interpreter with warnings as errors, and capture its output."""
    options = {"capture_output": True, "text": True, "timeout": 100, **options}
    return subprocess.run([sys.executable, "-W", "error", *map(str, args)], **options)


def run_script(source, **options):
    return run_python("-c", textwrap.dedent(source), **options)


async def succeed(value=None, after=0):
    await trio.sleep(after)
    return value


async def fail(error, after=0):
    await trio.sleep(after)
    raise error


def logged(caplog):
    """The library's log records, as (level name, exception or None)."""
    return [
        (record.levelname, record.exc_info[1] if record.exc_info else None)
        for record in caplog.records
        if record.name == "trio_abandon"
    ]
