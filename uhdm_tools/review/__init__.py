"""Manual keep and drop decisions: one queue, with a terminal frontend and a web frontend."""
