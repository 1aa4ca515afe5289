"""Errors, settings, atomic files and worker pools that every stage uses."""
