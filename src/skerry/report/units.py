"""Numbers as people read them."""

import math


def count(value: float) -> str:
    """1234567 becomes 1.23M."""
    scaled, prefix = _scale(value)
    return f"{scaled}{prefix.replace('G', 'B')}"


def size(value: float) -> str:
    """1234567 becomes 1.23 MB."""
    scaled, prefix = _scale(value)
    return f"{scaled} {prefix}B"


def duration(seconds: float) -> str:
    if not math.isfinite(seconds) or seconds < 0:
        return "?"
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    minutes = round(seconds / 60)
    if minutes < 60:
        return f"{int(seconds // 60)} min {int(seconds % 60)} s"
    if minutes < 48 * 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes // (24 * 60)} d {minutes // 60 % 24} h"


def _scale(value: float) -> tuple[str, str]:
    for prefix in ("", "k", "M", "G"):
        if abs(value) < 999.5:
            return f"{value:.3g}", prefix
        value /= 1000
    return f"{value:.3g}", "T"
