"""Launcher variables, rank order and interface choice. No torch."""
