"""`uhdm align` against the exact geometry of simulated capture sessions, and on real photos."""
