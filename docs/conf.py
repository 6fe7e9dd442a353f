"""The manual's settings. The build needs no network, so it links to no other manual."""

import pkgutil
import sys
from importlib import import_module
from importlib.metadata import version as installed_version
from typing import ParamSpec, TypeVar, TypeVarTuple

from sphinx.pycode import ModuleAnalyzer

project = "trio_abandon"
release = version = installed_version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "py:obj"
nitpicky = True
autodoc_member_order = "bysource"
autodoc_typehints = "signature"
maximum_signature_line_length = 88
python_use_unqualified_type_names = True

html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["wide.css"]
html_title = f"{project} {release}"
html_show_copyright = False

# The library makes these, so their constructors are no part of the API.
RETURNED_ONLY = {
    "AbandonedCall",
    "CallStatistics",
    "IteratorChannel",
    "Reader",
    "SweepReport",
    "Trial",
    "Writer",
}


def our_modules():
    return [sys.modules[n] for n in list(sys.modules) if n.startswith("trio_abandon.")]


def restore_modules(app):
    """Autodoc looks for ``#:`` comments in a class's ``__module__``, which some set to
    their public home. Point it back at the file that has the comments."""
    import_module("trio_abandon.testing")
    for module in our_modules():
        for owner, _ in ModuleAnalyzer.for_module(module.__name__).find_attr_docs():
            if isinstance(cls := getattr(module, owner, None), type):
                cls.__module__ = module.__name__


def hide_overloads(app):
    """`gather` has an overload for each number of functions. Show the general form."""
    module = import_module(project).gather.__module__
    analyzer = ModuleAnalyzer.for_module(module)
    analyzer.analyze()
    del analyzer.overloads["gather"]


def tidy_signature(app, what, name, obj, options, signature, returns):
    if what == "class" and obj.__name__ in RETURNED_ONLY:
        return "", None
    if signature:
        signature = signature.replace("<class 'Exception'>", "Exception")
        return signature.replace("<object object>", "..."), returns
    return None


def resolve_by_import(app, env, node, text):
    """Resolve a reference that names no entry of this manual as it is written.

    A type variable, or a name that imports from another project, becomes plain code.
    One of ours, written for another module, becomes a link. Anything else is an error.
    """
    name = node["reftarget"]
    if node.get("refdomain") != "py":
        return None
    last = name.rpartition(".")[2]
    for module in our_modules():
        if isinstance(vars(module).get(last), TypeVar | TypeVarTuple | ParamSpec):
            return text
    if name.startswith("trio_abandon."):
        return None
    link = env.get_domain("py").resolve_xref(
        env, node["refdoc"], app.builder, "obj", f"trio_abandon.{name}", node, text
    )
    if link is not None:
        return link
    # A bare word is more likely a parameter, such as `token`, than that module.
    if "." not in name:
        return None
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return None
    return text


def setup(app):
    app.connect("missing-reference", resolve_by_import)
    app.connect("builder-inited", restore_modules)
    app.connect("builder-inited", hide_overloads)
    app.connect("autodoc-process-signature", tidy_signature)
