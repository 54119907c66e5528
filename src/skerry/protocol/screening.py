"""Decides which updates of a round are too strange to merge."""

import math
from statistics import median_high, median_low

from skerry.protocol.messages import Offer
from skerry.protocol.state import Id

AGAINST_PEERS = 10.0
AGAINST_PAST = 100.0
"""A lone update has only the past to go by, and a learning rate may really have risen."""


def screen(offers: dict[Id, Offer], past: float) -> tuple[dict[Id, str], float]:
    """The updates to leave out, with reasons, and the size to remember. `past` is the one remembered."""
    bad = {id: "its update was not finite" for id, offer in offers.items() if not math.isfinite(offer.norm)}
    finite = {id: offer for id, offer in offers.items() if id not in bad and offer.norm > 0}
    for id, offer in finite.items():
        # More steps honestly make a larger update.
        others = [o.norm * max(1, offer.steps / max(1, o.steps)) for i, o in finite.items() if i != id]
        usual, factor = (max(median_low(others), past), AGAINST_PEERS) if others else (past, AGAINST_PAST)
        if usual > 0 and offer.norm > factor * usual:
            bad[id] = f"its update was {offer.norm / usual:,.0f} times the usual size"
    if good := [offer.norm for id, offer in finite.items() if id not in bad]:
        return bad, median_high(good)
    # Widen the limit after a round with nothing usable, so that a real change of scale cannot lock all out.
    return bad, past * AGAINST_PEERS if finite else past
