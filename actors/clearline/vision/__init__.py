"""Decoding, transforms, heads and decision rules: arrays in, values out."""
