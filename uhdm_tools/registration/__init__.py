"""Subpixel registration of a photo to its source: arrays in, `Geometry` out."""
