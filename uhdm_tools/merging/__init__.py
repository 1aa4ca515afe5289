"""Merging of one dataset into another."""
