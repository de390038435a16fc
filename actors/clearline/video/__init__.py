"""Recorded video: sealed jobs in, content-addressed results out."""
