"""A model and its verdicts as one HTML page, and its graphs for other tools."""
