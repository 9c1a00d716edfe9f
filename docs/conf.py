"""Sphinx settings."""

import os
import shutil
from importlib.metadata import version as installed_version
from pathlib import Path

project = "zinbwave"
author = "The zinbwave developers"
copyright = author
release = installed_version("zinbwave")

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
napoleon_custom_sections = ["Returns"]  # prose, where NumPy's style expects a list of types
templates_path = ["_templates"]
exclude_patterns = ["_build", "_templates", "jupyter_execute"]

nb_execution_mode = "force"
nb_execution_timeout = 600
nb_execution_raise_on_error = True
nb_output_stderr = "remove"  # progress bars; the tests turn the notebooks' warnings into errors
os.environ.pop("MPLBACKEND", None)  # any backend but the kernel's own would leave the plots out

html_theme = "sphinx_book_theme"
html_title = project
html_theme_options = {"navbar_persistent": []}  # the sidebar has a search box already
html_static_path = ["_static"]
html_css_files = ["manual.css"]

# Sphinx reads only what is under this folder.
here = Path(__file__).parent
(here / "tutorials").mkdir(exist_ok=True)
for notebook in (here.parent / "tutorials").glob("*.ipynb"):
    shutil.copy2(notebook, here / "tutorials")
