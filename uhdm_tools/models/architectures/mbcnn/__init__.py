"""MBCNN and its tiled form."""
