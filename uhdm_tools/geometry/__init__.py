"""Boxes, homographies and the photo-to-source mapping."""
