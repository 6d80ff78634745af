"""The client that runs native code on all cores."""
