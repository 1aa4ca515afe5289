"""Image discovery, decoding and encoding.

Images are upright RGB arrays of shape (height, width, 3). Points are (x, y), with pixel centers at integers.
"""
