"""Skerry's exceptions. Each message names the fact, the place and the fix."""


class Error(Exception):
    """Base of everything that Skerry raises on purpose."""


class SetupError(Error):
    """Bad input, variables or machine set-up. Trying again unchanged will not help."""


class LinkError(Error):
    """Other ranks or islands could not be reached before a deadline."""
