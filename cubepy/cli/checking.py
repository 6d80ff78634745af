"""`cubepy check`: tests a device, and reports in a form that can be pasted into a bug."""

from __future__ import annotations

import platform
import time
from collections import Counter
from collections.abc import Callable
from importlib import metadata

import cubepy
from cubepy import driver_checks
from cubepy.cli.conformance import CASES, Case
from cubepy.driver_checks import FAILED, PASSED
from cubepy.errors import FeatureNotSupported
from cubepy.runtime import devices
from cubepy.runtime.client import Client

_PACKAGES = ("numpy", "llvmlite", "wgpu", "cuda-bindings")


def check_device(name: str | None, show: Callable[[str], None]) -> bool:
    """Whether nothing failed. Each line is shown at once, in case the driver then crashes."""
    client, start = devices.open_unchecked(name or devices.default_name()), time.perf_counter()
    for key, value in _facts(client).items():
        show(f"{key + ':':10}{value}")
    show("")
    counts = Counter[str]()

    def note(title: str, outcome: str, why: str = "") -> None:
        counts[outcome] += 1
        show(f"{outcome:15}{title}{why and ': '}{why}")

    for title, outcome in driver_checks.examine(client).items():
        note(f"driver: {title}", outcome)
    for title, case in CASES.items():
        note(title, *_outcome(case, client))
    totals = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    show(f"\n{totals}, in {time.perf_counter() - start:.0f} s")
    return not counts[FAILED]


def _outcome(case: Case, client: Client) -> tuple[str, str]:
    """Only an error's first line is kept: the rest would show the user's paths."""
    try:
        case(client)
        client.sync()
    except Exception as error:
        if isinstance(error, FeatureNotSupported) and error.api == "f64":
            return "skipped", "the device lacks f64"
        kind = "" if type(error) is AssertionError else f"{type(error).__name__}: "
        return FAILED, kind + str(error).strip().partition("\n")[0]
    return PASSED, ""


def _facts(client: Client) -> dict[str, str]:
    known = client.properties
    installed = {found.name: found.version for found in metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in _PACKAGES if name in installed]
    return {
        "cubepy": f"{cubepy.__version__}, with {', '.join(versions)}",
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "device": f"{client.name}, {known.name}",
        "driver": client._driver or "none",
        "limits": f"{known.max_units} units, {known.max_shared_bytes} bytes of shared memory, "
        f"planes of {known.plane_size or 'unknown size'}",
        "features": " ".join(sorted(client._target.features)),
    }
