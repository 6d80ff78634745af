"""Launches exported kernels, with no source and no compilation.

`folder` reads an export. Each binary with its manifest is a `module`; `kernels` presents a kernel's
modules as one launchable kernel, and `matching` picks the module for each launch. `journal` lets
the command line change an export's files all at once.
"""
