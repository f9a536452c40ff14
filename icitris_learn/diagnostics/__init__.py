"""Data checks, held-out tests and the HTML report."""
