"""The operator's read-only web page."""
