"""The generated tables agree with the C compiler's reading of Vulkan's own header."""

import ctypes
import re
import subprocess

import pytest

from cubepy.runtime.vulkan import api, loader
from tests.tools import tool


def test_structures_and_constants_match_the_header(tmp_path):
    header = "#include <stddef.h>\n#include <vulkan/vulkan_core.h>\n"
    gcc = [tool("gcc"), "-xc", "-"]
    known = subprocess.run([*gcc, "-E"], input=header, capture_output=True, text=True, check=True)
    names = set(re.findall(r"\w+", known.stdout))  # the system's header may be the older
    claims = [f"{name} == {getattr(api, name)}" for name in names.intersection(dir(api))]
    for name in names.intersection(api.STRUCTURES):
        structure = loader.ctype(name)
        claims.append(f"sizeof({name}) == {ctypes.sizeof(structure)}")
        for member, _ in structure._fields_:
            claims.append(f"offsetof({name}, {member}) == {getattr(structure, member).offset}")
    assert len(claims) > 600
    source = header + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    done = subprocess.run([*gcc, "-fsyntax-only"], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_misspelt_member_is_refused():
    with pytest.raises(AttributeError):
        loader.new("VkBufferCreateInfo", sise=4)
