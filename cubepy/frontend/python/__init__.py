"""Python's syntax: how each kind of statement and expression is lowered.

Each registers with `core.context.lowers`, under the class of its node in `ast`.
"""

from cubepy.frontend.python import (  # noqa: F401  (importing each one registers it)
    comprehensions,
    expressions,
    failures,
    names,
    patterns,
    statements,
)
