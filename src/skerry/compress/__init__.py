"""Tensor layout, codecs, error feedback and outer rules."""
