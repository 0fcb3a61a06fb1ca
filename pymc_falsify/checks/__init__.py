"""Whether the residuals bear out the stated errors. Every result stores the answer."""
