"""The manual's settings. The build needs no network, so it links to no other manual."""

import sys
from importlib import import_module
from importlib.metadata import version as installed_version

from sphinx.pycode import ModuleAnalyzer

project = "trio_abandon"
release = version = installed_version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_typehints = "none"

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


def restore_modules(app):
    """Autodoc looks for ``#:`` comments in a class's ``__module__``, which some set to
    their public home. Point it back at the file that has the comments."""
    import_module("trio_abandon.testing")
    for name, module in list(sys.modules.items()):
        if name.startswith("trio_abandon."):
            for owner, _ in ModuleAnalyzer.for_module(name).find_attr_docs():
                if isinstance(cls := getattr(module, owner, None), type):
                    cls.__module__ = name


def tidy_signature(app, what, name, obj, options, signature, returns):
    if what == "class" and obj.__name__ in RETURNED_ONLY:
        return "", None
    if signature:
        signature = signature.replace("<class 'Exception'>", "Exception")
        return signature.replace("<object object>", "..."), returns
    return None


def setup(app):
    app.connect("builder-inited", restore_modules)
    app.connect("autodoc-process-signature", tidy_signature)
