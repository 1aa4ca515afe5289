"""One page template for each kind of document."""
