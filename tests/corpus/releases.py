"""Installing releases apart from each other, and sweeping a scenario on one."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import trio

from .records import DEFAULTS, Search

ROOT = Path(__file__).parents[2]
#: Real seconds for one scenario under all the seeds.
PATIENCE = 600


class Release(NamedTuple):
    library: str
    version: str

    def folder(self, parent):
        # By this name the sweep tells the library's lines from the scenario's.
        return Path(parent, f"{self.library}-{self.version}", "site-packages")

    def install(self, parent):
        pins = {"trio": trio.__version__, self.library: self.version}
        command = [sys.executable, "-m", "uv", "pip", "install", "--quiet"]
        command += ["--python", sys.executable, "--target", self.folder(parent)]
        command += [f"{name}=={version}" for name, version in pins.items()]
        subprocess.run([*command, "h2", "trustme"], check=True)


class Check(NamedTuple):
    release: Release
    scenario: str
    #: What the report's first line must contain, or None if there must be no bug.
    finding: str | None
    search: Search = DEFAULTS

    def run(self, parent):
        """Return whether each sweep gave `finding`, and their reports."""
        command = [sys.executable, "-m", f"{__package__}.worker", *self.release]
        command += [self.scenario, "bug" if self.finding else "pass"]
        command += [json.dumps(self.search)]
        path = self.release.folder(parent)
        env = {"PYTHONPATH": str(path), "CORPUS_LIBRARY": self.release.library}
        try:
            worker = subprocess.run(
                command,
                cwd=ROOT,
                env=os.environ | env,
                capture_output=True,
                text=True,
                timeout=PATIENCE,
            )
        except subprocess.TimeoutExpired:
            return Result(False, f"No result after {PATIENCE} s.")
        if worker.returncode:
            return Result(False, worker.stderr)
        findings = json.loads(worker.stdout)
        return Result(all(map(self.is_expected, findings)), worker.stderr or "No bug.")

    def is_expected(self, line):
        if line is None or self.finding is None:
            return line is self.finding
        return line.startswith(self.finding)


class Result(NamedTuple):
    is_as_recorded: bool
    reports: str

    def __str__(self):
        return "ok" if self.is_as_recorded else "WRONG"
