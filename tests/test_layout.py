"""Imports point one way, use only Trio's public API, and have no side effects."""

import ast
import re
from importlib.util import resolve_name

import pytest

from .helpers import ROOT, run_script

BASE = {"_checks", "_log"}
MAY_USE = {
    "_checks": set(),
    "_log": set(),
    "_cancel": BASE,
    "_scope": BASE | {"_cancel"},
    "to_thread": BASE | {"_cancel"},
    "_hedge": BASE | {"_cancel", "_scope"},
    "httpx": BASE | {"_cancel", "_scope", "_hedge"},
    "_dump": BASE | {"_cancel", "_scope", "to_thread"},
    "testing": BASE | {"_cancel", "_scope", "to_thread"},
}
MODULES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in (ROOT / "trio_abandon").rglob("*.py")
)


def source(module):
    return ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8")


def imports(module):
    for node in ast.walk(ast.parse(source(module))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = resolve_name(relative, module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("module", [m for m in MODULES if m != "trio_abandon.__init__"])
def test_imports_point_one_way(module):
    layer = module.split(".")[1]
    used = {n.split(".")[1] for n in imports(module) if n.startswith("trio_abandon.")}
    assert used <= MAY_USE[layer] | {layer}


def test_one_module_uses_a_private_part_of_trio():
    users = {
        module
        for module in MODULES
        for text in [source(module), *imports(module)]
        if re.search(r"\btrio(\.\w+)*\._[a-z]", text)
    }
    assert users == {"trio_abandon.testing._schedule"}


def test_importing_has_no_side_effects():
    done = run_script("""
        import atexit, concurrent.futures, logging, os, signal, sys, threading
        import trio.testing

        def forbidden(*args, **kwargs):
            sys.exit("a side effect at import")

        atexit.register = os.register_at_fork = sys.addaudithook = forbidden
        signal.signal = threading.Thread.start = forbidden
        import trio_abandon, trio_abandon.testing

        print(logging.getLogger("trio_abandon").handlers, "httpx" in sys.modules)
    """)
    assert (done.stdout, done.stderr) == ("[] False\n", "")
