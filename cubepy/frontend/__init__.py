"""From a Python function and the facts about its arguments to typed SSA."""
