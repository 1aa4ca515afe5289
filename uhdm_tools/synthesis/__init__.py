"""Training pairs with synthesized moiré, rendered in batches on the training device."""
