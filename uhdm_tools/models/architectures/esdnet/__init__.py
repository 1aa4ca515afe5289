"""ESDNet, its tiled form and its official checkpoint keys."""
