"""`uhdm eval` and `uhdm benchmark`: scores on a split, and the tables and figures that compare methods."""
