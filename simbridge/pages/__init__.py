"""The HTML templates, embedded images and plot style that all reports share."""
