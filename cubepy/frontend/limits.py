"""How large a kernel may be. Past these, compiling would take minutes or exhaust a driver."""

UNROLLED_COPIES = 16_384  # of one loop body, counting the unrolled loops around it
OPERATIONS = 200_000
CALLS = 10_000  # inlined, in all
CALL_DEPTH = 64
NESTING = 128  # of run-time branches and loops; each `elif` is one deeper
LOCAL_BYTES = 64 * 1024  # for each unit
TABLE_BYTES = 256 * 1024  # for each constant table
VECTOR_LENGTH = 64
