"""HTML templates, embedded images and the plot style, which all reports share."""
