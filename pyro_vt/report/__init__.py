"""An experiment's results in HTML, for a notebook or as a page."""
