"""Load image pairs as arrays, tensors and batches of crops."""
