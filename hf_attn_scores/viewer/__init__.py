"""Makes the interactive page, which is one HTML file that needs no network."""
