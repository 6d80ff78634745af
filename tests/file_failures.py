"""Makes an action fail at its n-th file operation, whichever function it uses for that."""

import contextlib
import errno
import io
import os
import sys

from cubepy import FormatError

FAILURES = ["disk full", "Ctrl-C", "killed"]
_CHANGING = (io.open, os.mkdir, os.rmdir, os.rename, os.replace, os.unlink, os.fsync, os.open)


def _is_file_operation(function):
    return function in _CHANGING or isinstance(getattr(function, "__self__", None), io.IOBase)


def fail_at(step, failure, action):
    """Whether the action got as far as that operation.

    A kill is an exception after which every later operation fails too, so no handler can tidy up.
    """
    seen = 0

    def watch(frame, event, function):
        nonlocal seen
        if event == "c_call" and _is_file_operation(function):
            seen += 1
            if seen == step + 1 or (seen > step and failure == "killed"):
                if failure == "disk full":
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                raise KeyboardInterrupt

    def keep_watching(frame, event, argument):
        sys.setprofile(watch)  # Python drops a profiler that raises
        return keep_watching

    tracer = sys.gettrace()
    with contextlib.suppress(OSError, KeyboardInterrupt, FormatError):
        try:
            sys.settrace(keep_watching)
            action()
        finally:
            sys.settrace(tracer)
            sys.setprofile(None)
    return seen > step
