"""`uhdm demo`: the whole pipeline on simulated photos."""
