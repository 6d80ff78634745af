"""The back ends. Each translates the operations that it declares legal, one by one."""
