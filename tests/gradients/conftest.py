"""An adjoint is an ordinary kernel, so without --large most of these run on `debug` and `cuda`."""

from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        client = getattr(item, "callspec", None) and item.callspec.params.get("client")
        is_chosen = item.get_closest_marker("only")
        if Path(__file__).parent in item.path.parents and not is_chosen:
            if client not in (None, "debug", "cuda"):
                item.add_marker(pytest.mark.large)
