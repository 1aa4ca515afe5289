"""`uhdm history` and `uhdm remove`."""
