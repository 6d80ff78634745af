"""Rewrites that exist only because some driver miscompiles valid code. See docs/drivers.md."""
