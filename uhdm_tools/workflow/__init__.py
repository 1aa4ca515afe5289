"""The table of stages, and the commands that run other stages."""
