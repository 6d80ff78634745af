"""The `cpu` client: it loads a kernel's native code into this process and runs it on all cores."""
