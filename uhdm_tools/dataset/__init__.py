"""Storage: the files of a dataset directory and their formats. It defines no command and does not import torch."""
