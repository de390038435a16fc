"""The cells, the models in them, and whose fault it is when one dies."""
