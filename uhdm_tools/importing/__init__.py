"""`uhdm import`: external datasets and their realignment."""
