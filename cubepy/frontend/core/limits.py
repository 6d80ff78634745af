"""How large a kernel may be. Past these, compiling would take minutes or exhaust a driver."""

UNROLLED_COPIES = 16_384  # of one loop body, counting the unrolled loops around it
# Expressions and statements lowered, and operations made, once all is unrolled and inlined.
SIZE = 150_000
SIZE_PER_LINE = 100  # is added to that, so that long source alone never passes the limit
CALL_SIZE = 10  # what inlining a call adds to the size
CALL_DEPTH = 64
NESTING = 128  # of run-time branches and loops; each `elif` is one deeper
LOCAL_BYTES = 64 * 1024  # for each unit
TABLE_BYTES = 256 * 1024  # for each constant table
VECTOR_LENGTH = 64
ARRAY_ELEMENTS = 256  # of a matrix, or any other array in registers
SELECTED_ELEMENTS = 16  # a larger own array goes to memory if it is indexed at run time
COPIED_ITEMS = 1024  # of an array expression that a unit must keep in its own memory
SORTED_ITEMS = 64  # at run time, where every pair is compared
COMPTIME_SIZE = 1 << 16  # bits of an integer, or items of a sequence, that an operator makes
COMPTIME_RANGE = 1 << 22  # items of a range that is handed to Python
TILE_ELEMENTS = 40_960  # 256 x 160 sums of f32 fill most of a multiprocessor's registers
PADDED_TILE_ELEMENTS = 65_536
PRINTED_ELEMENTS = 64  # of a larger tile, `print` shows the ends of each axis
