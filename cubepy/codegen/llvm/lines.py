"""LLVM's metadata for source lines, from which PTX gets its `.file` and `.loc` directives."""

from __future__ import annotations

import os
from urllib.parse import quote

from cubepy.errors import Location

_FIRST = 100  # metadata nodes with lower numbers are the emitters' own
_PLAIN = " !#$%&'()*+,/:;<=>?@[]^`{|}"


class LineTable:
    """Lines only: it changes no instruction, and does not make the PTX a debug build."""

    def __init__(self) -> None:
        self._nodes: dict[str, str] = {}
        self._tags: dict[tuple[str, int], str] = {}
        self._unit = self._function = ""

    def _node(self, text: str) -> str:
        return self._nodes.setdefault(text, f"!{_FIRST + len(self._nodes)}")

    def _file(self, path: str) -> str:
        """PTX is ASCII and its strings have no escapes, so other bytes are written as in a URL."""
        whole = path if path.startswith("<") else os.path.abspath(path).replace(os.sep, "/")
        name = quote(whole.encode(errors="backslashreplace"), _PLAIN)
        return self._node(f'!DIFile(filename: "{name}", directory: "")')

    def tag(self, location: Location) -> str:
        """What follows an instruction that comes from there."""
        if (found := self._tags.get(key := (location.file, location.line))) is None:
            if not self._function:
                self._open(next(reversed([*location.chain()])))
            inside = f"scope: {self._function}, file: {self._file(location.file)}, discriminator: 0"
            scope = self._node(f"!DILexicalBlockFile({inside})")
            place = self._node(f"!DILocation(line: {location.line}, scope: {scope})")
            found = self._tags[key] = f", !dbg {place}"
        return found

    def _open(self, first: Location) -> None:
        file, kind = self._file(first.file), self._node("!DISubroutineType(types: !{})")
        self._unit = self._node(
            f"distinct !DICompileUnit(language: DW_LANG_C, file: {file}, isOptimized: true, "
            "emissionKind: DebugDirectivesOnly)"
        )
        self._function = self._node(
            f'distinct !DISubprogram(name: "kernel", file: {file}, line: {first.line}, '
            f"scopeLine: {first.line}, type: {kind}, unit: {self._unit}, "
            "spFlags: DISPFlagDefinition | DISPFlagOptimized)"
        )

    def function_tag(self) -> str:
        return f" !dbg {self._function}" if self._function else ""

    def metadata(self) -> str:
        if not self._function:
            return ""
        version = self._node('!{i32 2, !"Debug Info Version", i32 3}')
        lines = [f"!llvm.dbg.cu = !{{{self._unit}}}", f"!llvm.module.flags = !{{{version}}}"]
        return "\n".join([*lines, *(f"{name} = {text}" for text, name in self._nodes.items())])
