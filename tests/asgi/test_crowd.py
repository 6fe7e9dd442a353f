import json

import pytest

from ..helpers import ROOT, posix_only, run_python


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("framework", ["starlette", "fastapi", "quart"])
def test_500_clients_hang_ups_and_a_sigterm(framework, version):
    done = run_python("-m", f"{__package__}.crowd", framework, version, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == {
        "statuses": {"fits: 200": 235, "endless: 503": 15},
        "cancelled": {"leaves: client-disconnected": 125, "endless: SIGTERM": 15},
        "left": [0, 0, 0],
    }
