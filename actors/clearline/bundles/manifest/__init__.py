"""The `manifest.json` format: an image model with its preprocessing, family and rules."""
