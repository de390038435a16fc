"""What to load, evict and dispatch. Nothing here does I/O or reads a clock."""
