"""Simulated phone photos of a screen, with their true geometry."""
