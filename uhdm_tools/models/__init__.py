"""The networks, their checkpoints, and the engines that run them on images of any size.

Imports point one way: `blocks`, `tiling`, `network`, `padding` < `registry`, `user_network` < `architectures` <
`catalog` < `checkpoint`, `engines` < `restorer`. This file imports nothing, so that settings can import `options` and
`training_defaults` without loading torch.
"""
