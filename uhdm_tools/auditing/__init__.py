"""The read-only commands `uhdm status` and `uhdm verify`."""
