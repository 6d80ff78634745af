"""Rewrites the IR until a back end can spell it: checks, barriers, atomics, planes, storage."""
