import logging

# PyTensor logs how it read its configuration, which a quiet build would print.
logging.getLogger("pytensor").propagate = False

project = "pymc-falsify"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
html_show_copyright = False
exclude_patterns = ["_build"]
default_role = "code"
myst_heading_anchors = 3
# The notebook is stored with its pictures, and the tests run its code.
nb_execution_mode = "off"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_ivar = True
napoleon_use_rtype = False
autodoc_inherit_docstrings = False
