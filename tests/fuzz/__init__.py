"""Differential testing: see docs/testing.md."""
