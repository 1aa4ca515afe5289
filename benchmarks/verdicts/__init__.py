"""Benchmark of the verdicts of `uhdm align` on real photos, with and without injected faults."""
