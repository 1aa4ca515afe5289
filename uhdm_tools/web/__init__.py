"""The local web server behind the slideshow and the review page."""
