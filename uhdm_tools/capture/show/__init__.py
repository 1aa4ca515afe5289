"""The slideshow for the monitor being photographed."""
