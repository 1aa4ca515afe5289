"""Float32 convolution kernels for tiled CPU inference, written in Python and compiled by llvmlite on first use."""
