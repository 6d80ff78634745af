"""Back ends. Each only spells operations; what it cannot spell is rewritten beforehand."""
