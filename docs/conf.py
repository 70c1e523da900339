"""Sphinx's settings for the manual: sphinx-build -W docs build/manual"""

import os

from docutils import nodes
from docutils.parsers.rst import Directive
from sphinx.application import Sphinx

import onnxsplit
from onnxsplit.cli.parser import parser_of

os.environ |= {"COLUMNS": "92", "NO_COLOR": "1"}  # argparse would go by the terminal

project, version = "onnxsplit", onnxsplit.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.autosectionlabel", "sphinx.ext.napoleon"]
default_role = "py:obj"
highlight_language = "text"
smartquotes = False  # which would turn the dashes of a flag into one

autosectionlabel_prefix_document = True
autosectionlabel_maxdepth = 2
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings say in words what each argument takes
napoleon_use_ivar = True
napoleon_attr_annotations = False  # which would show the private modules that types come from

html_theme = "furo"
html_title = f"onnxsplit {version}"
html_show_copyright = html_copy_source = False


class CommandHelp(Directive):
    """`.. command-help:: NAME` shows what that command's `--help` prints."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        parser = parser_of(self.arguments[0])
        parser.epilog = None  # the exit statuses, which the page gives once
        return [nodes.literal_block(text=parser.format_help(), language="text")]


def setup(app: Sphinx) -> None:
    app.add_directive("command-help", CommandHelp)
