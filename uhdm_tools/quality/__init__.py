"""Measurements and fault checks of a registered pair."""
