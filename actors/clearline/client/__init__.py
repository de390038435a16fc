"""Clearline from Python."""
