"""`uhdm train`: configuration, losses, the training loop, validation and resuming."""
