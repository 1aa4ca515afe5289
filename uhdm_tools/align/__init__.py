"""`uhdm align`: identify each photo's source, register it, check the pair and write it."""
