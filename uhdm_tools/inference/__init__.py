"""`uhdm restore` and the model exports."""
