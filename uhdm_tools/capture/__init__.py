"""Getting photos of a screen: the slideshow for a real shoot, and the simulator."""
