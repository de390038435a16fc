"""A rendered production line and a model for it, so that Clearline can be tried offline."""
