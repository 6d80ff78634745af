"""The `cubepy` command line. Nothing else in cubepy imports it.

`commands` and `options` declare it. `scripts` runs the user's file and `selection` finds its
kernels; `dumping` and `exporting` compile them, and `saving` writes the results.
"""

from cubepy.cli.commands import main

__all__ = ["main"]
