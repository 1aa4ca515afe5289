"""Identification of the source that a photo shows."""
