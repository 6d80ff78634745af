"""One file for each kind of value, with its attributes, subscripts and operators.

Each registers a subclass of `core.handlers.Handlers`. `sequences` and `prelude` hold
what several kinds share. Tiles have a folder of their own.
"""

from cubepy.frontend.objects import (  # noqa: F401  (importing each one registers it)
    comptime,
    dicts,
    functions,
    host_arrays,
    instances,
    iterators,
    lists,
    numpy_records,
    plane_matrices,
    positions,
    scalars,
    strings,
    structs,
    tuples,
    variant_handlers,
    vectors,
    views,
)
