"""From a call in Python to compiled code that runs: arguments, specialisations and launchers."""
