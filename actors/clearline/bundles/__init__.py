"""Both bundle formats, from an archive or directory to one description of a model."""
