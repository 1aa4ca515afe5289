"""Strategies for running a network on images of any size. `Restorer` selects one for each image."""
