"""Imports point one way, use only Trio's public API, and have no side effects."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from .helpers import ROOT, run_script

# Each part, and the parts directly under it. It may also use whatever those may use.
USES = {
    "_util": [],
    "_cancel": ["_util"],
    "_process": ["_util"],
    "_scope": ["_cancel"],
    "_scope.shortcuts": ["_scope"],
    "_resilience": ["_scope.shortcuts"],
    "_http": ["_resilience"],
    "httpx": ["_http"],
    "httpx2": ["_http"],
    "_redis": ["_resilience"],
    "redis": ["_redis"],
    "_asgi": ["_cancel"],
    "asgi": ["_asgi"],
    "to_thread._sockets": ["_cancel"],
    "to_thread._calls": ["to_thread._sockets"],
    "to_thread._streams": ["to_thread._calls"],
    "to_thread._stdio": ["to_thread._streams"],
    "to_thread": ["to_thread._stdio"],
    "_dump": ["_scope", "to_thread"],
    "testing": ["_scope", "to_thread"],
    "__init__": ["_process", "_resilience", "_dump"],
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


def our_imports(module):
    """The modules of ours that `module` imports, in functions or for types too."""
    for name in imports(module):
        options = [name, f"{name}.__init__", name.rpartition(".")[0]]
        options.append(f"{options[-1]}.__init__")
        yield from [each for each in options if each in MODULES][:1]


def part_of(module):
    inside = [part for part in USES if f"{module}.".startswith(f"trio_abandon.{part}.")]
    return max(inside, key=len)


def may_use(part):
    return {part}.union(*map(may_use, USES[part]))


def test_imports_point_one_way():
    assert not [
        (module, used)
        for module in MODULES
        for used in our_imports(module)
        if part_of(used) not in may_use(part_of(module))
    ]


def test_no_modules_import_each_other():
    graph = {module: set(our_imports(module)) for module in MODULES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_the_sweep_uses_private_parts_of_trio():
    users = {
        module
        for module in MODULES
        for text in [source(module), *imports(module)]
        if re.search(r"\btrio(\.\w+)*\._[a-z]", text)
    }
    assert users == {"trio_abandon.testing._sweep._trio_internals"}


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
