"""Writes cubepy/runtime/vulkan/api.py: the part of Vulkan that the client uses.

    python scripts/write_vulkan_api.py PATH/TO/vk.xml

It needs Khronos's registry at version 1.4.311 or later, as in conda-forge's `libvulkan-headers`.
What to write is found in the client's source: each `vkName`, `VkName` and `VK_NAME` there.
"""

import re
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

FOLDER = Path(__file__).parent.parent / "cubepy/runtime/vulkan"
OUTPUT = FOLDER / "api.py"
SCALARS = {"char": "char", "uint8_t": "u8", "uint32_t": "u32", "int32_t": "i32", "float": "f32"}
SCALARS |= {"uint64_t": "u64", "size_t": "size", "void": "void"}
HEADER = '''"""Vulkan's constants, structures and commands, as far as the client uses them.

scripts/write_vulkan_api.py writes this file from Khronos's registry, version {version}, which is
copyright The Khronos Group Inc., under the MIT licence. `loader` reads the tables.
"""
'''


def for_vulkan(elements):
    """Leaves out the variants for Vulkan SC."""
    return [each for each in elements if "vulkan" in each.get("api", "vulkan").split(",")]


class Registry:
    def __init__(self, path):
        root = ElementTree.parse(path).getroot()
        self.types = {
            each.get("name") or each.findtext(".//name"): each
            for each in for_vulkan(root.findall("types/type"))
        }
        self.commands = {
            each.findtext("proto/name"): each
            for each in for_vulkan(root.findall("commands/command"))
        }
        self.constants = {}
        for parent in (*root.findall("enums"), *root.findall("feature"), *root.iter("extension")):
            for each in for_vulkan(parent.iter("enum")):
                if (value := self._value(each, parent)) is not None:
                    self.constants[each.get("name")] = value
        patch = "".join(self.types["VK_HEADER_VERSION"].itertext()).split()[-1]
        newest = max(each.get("number") for each in for_vulkan(root.findall("feature")))
        self.version = f"{newest}.{patch}"

    @staticmethod
    def _value(enum, parent):
        if bit := enum.get("bitpos"):
            return 1 << int(bit)
        if offset := enum.get("offset"):
            extension = int(enum.get("extnumber") or parent.get("number"))
            return (10**9 + 1000 * (extension - 1) + int(offset)) * (-1 if enum.get("dir") else 1)
        value = enum.get("value", "")
        return int(value, 0) if re.fullmatch(r"-?\d+|0x[0-9A-Fa-f]+", value) else None

    def kind(self, name):
        """One of the names in `SCALARS`, or `pointer`, or a structure's name."""
        if name in SCALARS:
            return SCALARS[name]
        found = self.types[name]
        if alias := found.get("alias"):
            return self.kind(alias)
        match found.get("category"):
            case "struct":
                return name
            case "enum":
                return "i32"
            case "handle":
                return "pointer" if found.findtext("type") == "VK_DEFINE_HANDLE" else "u64"
        return self.kind(found.findtext("type"))

    def declared(self, element):
        """The kind of a member or parameter, with `*length` after an array's."""
        if "*" in (element.find("type").tail or ""):
            return "pointer"
        kind, after = self.kind(element.findtext("type")), element.find("name").tail or ""
        if not after.startswith("["):
            return kind
        return f"{kind}*{self.constants.get(element.findtext('enum')) or int(after.strip('[]'))}"

    def structure(self, name):
        """Its `sType` or None, and its members."""
        members = for_vulkan(self.types[name].findall("member"))
        tag = self.constants.get(members[0].get("values"))
        return tag, [(member.findtext("name"), self.declared(member)) for member in members]


def quoted(words, indent):
    lines = textwrap.wrap(" ".join(words), 96 - indent)
    return "\n".join(f'{" " * indent}"{line}{" " * (line is not lines[-1])}"' for line in lines)


def written(registry):
    source = "".join(path.read_text() for path in sorted(FOLDER.glob("*.py")) if path != OUTPUT)
    used = sorted(set(re.findall(r"\b(?:vk[A-Z]|Vk[A-Z]|VK_)\w+", source)))
    lines = [HEADER.format(version=registry.version)]
    lines += [f"{name} = {registry.constants[name]}" for name in used if name in registry.constants]
    errors = {n: name for name, n in registry.constants.items() if name.startswith("VK_ERROR_")}
    lines += ["", "ERRORS = {", *(f'    {n}: "{errors[n]}",' for n in range(-1, -14, -1)), "}"]
    lines += [
        "",
        "# The `sType` if there is one, and each member as name:type or name:type*length.",
    ]
    lines.append("STRUCTURES: dict[str, tuple[int | None, str]] = {")
    wanted = [name for name in used if name in registry.types and registry.kind(name) == name]
    for name in wanted:
        tag, members = registry.structure(name)
        inner = [kind.partition("*")[0] for _, kind in members if kind.startswith("Vk")]
        wanted += [each for each in dict.fromkeys(inner) if each not in wanted]
        text = quoted([f"{member}:{kind}" for member, kind in members], 8)
        lines += [f'    "{name}": (', f"        {tag},", f"{text},", "    ),"]
    lines += ["}", "", "# The result's type, then those of the parameters.", "COMMANDS = {"]
    for name in filter(registry.commands.__contains__, used):
        command = registry.commands[name]
        parts = [command.find("proto"), *for_vulkan(command.findall("param"))]
        kinds = ["pointer" if name.endswith("ProcAddr") else registry.declared(parts[0])]
        lines.append(f'    "{name}": "{" ".join([*kinds, *map(registry.declared, parts[1:])])}",')
    return "\n".join([*lines, "}", ""])


if __name__ == "__main__":
    OUTPUT.write_text(written(Registry(sys.argv[1])))
