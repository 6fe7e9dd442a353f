"""Run every ``bench_*.py``, or those named: ``python -m tests.benchmarks scopes``."""

import importlib
import os
import platform
import sys
from pathlib import Path

import trio

known = [path.stem[6:] for path in sorted(Path(__file__).parent.glob("bench_*.py"))]
names = sys.argv[1:] or known
if unknown := set(names) - set(known):
    sys.exit(f"no benchmark named {', '.join(unknown)}; there are: {', '.join(known)}")

print(
    f"Python {platform.python_version()}, Trio {trio.__version__},"
    f" {platform.system()} {platform.machine()}, {os.cpu_count()} cores"
)
for name in names:
    print(f"\n{name}")
    importlib.import_module(f"{__package__}.bench_{name}").main()
