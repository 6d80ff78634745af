"""Proves that no two units touch the same item, so that an update needs no atomic.

Start with `ownership`. The rest describe two executions of a kernel, and compare their indexes.
"""
