"""Sphinx's settings for the manual: sphinx-build -W docs build/manual"""

import sys
from pathlib import Path

import onnxsplit

sys.path.insert(0, str(Path(__file__).parent))  # for `parsers`

project, version = "onnxsplit", onnxsplit.__version__
extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosectionlabel",
    "sphinx.ext.napoleon",
    "sphinxarg.ext",
]
default_role = "py:obj"
highlight_language = "text"
smartquotes = False  # which would turn the dashes of a flag into one

autosectionlabel_prefix_document = True
autosectionlabel_maxdepth = 2
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings say in words what each argument takes
napoleon_use_ivar = True

html_theme = "furo"
html_title = f"onnxsplit {version}"
html_show_copyright = False
