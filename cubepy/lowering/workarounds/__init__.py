"""Rewrites that exist only because some driver miscompiles valid code."""
