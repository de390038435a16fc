"""The routes: which model serves each, and which source has its files."""
