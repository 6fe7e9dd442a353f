"""A blocking subprocess call that ends the whole process group when it is abandoned."""

import os
import signal
import subprocess
from functools import partial

from trio_abandon import TokenCancelled, to_thread


def output_of(command):
    """Call this in a worker of `run_sync` or `submit`."""
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        kill = partial(os.killpg, process.pid, signal.SIGKILL)
        try:
            with to_thread.on_abandon(kill):
                return process.communicate()[0]
        except TokenCancelled:  # it was abandoned before the block began
            kill()
            raise
