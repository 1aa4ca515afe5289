"""Document sources: generated pages and the user's PDFs, rasterized for the screen and at print resolution."""
