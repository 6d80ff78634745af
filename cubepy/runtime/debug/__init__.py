"""The `debug` client: an interpreter of the IR that reports what other clients leave undefined."""
