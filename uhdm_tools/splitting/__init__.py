"""`uhdm split`: train, val and test splits without leakage."""
