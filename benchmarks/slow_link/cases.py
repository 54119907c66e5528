"""Every run that the benchmark makes."""

from dataclasses import dataclass, replace

from benchmarks.training import Case


@dataclass(frozen=True)
class Link:
    mbit: int | None = None
    round_trip_ms: int = 0
    loss_percent: float = 0
    limit: str | None = None
    """SKERRY_MAX_RATE."""


RATES = (1, 10, 100, 3000)
LINKS = {
    "fast": Link(),
    "far": Link(10, round_trip_ms=100, loss_percent=1),
    "metered": Link(10, limit="160kbit"),
}
LINKS |= {f"{mbit}Mbit": Link(mbit) for mbit in RATES}
PACE_ONLY = 70
"""A run of no more steps than this is only timed."""

# Each is DDP at its best rate.
CODE = Case("code", "ddp", lr=2e-3, steps=2000, batch=8)
HEADLINE = replace(CODE, optimizer="muon", lr=4e-3)
SHORT = replace(HEADLINE, steps=500, lr=8e-3)
TINY = replace(SHORT, steps=100, lr=32e-3)
TWO_TEXTS = replace(CODE, work="two-texts")
FOUR_TEXTS = replace(CODE, work="four-texts", islands=4, lr=4e-3)
SIXTEEN = Case("crowd", "ddp", lr=8e-3, steps=1200, batch=6, islands=16, optimizer="muon")
SIXTY_FOUR = Case("crowd", "ddp", lr=4e-3, steps=1200, batch=2, islands=64)
WIDE = Case("wide", "ddp", lr=4e-4, steps=1200, batch=8)
FINETUNE = Case("finetune", "ddp", lr=1e-4, steps=200, batch=4)
LORA = Case("lora", "ddp", lr=1e-3, steps=200, batch=2)
IMAGES = Case("images", "ddp", lr=3e-3, steps=2000, batch=32)
GPT = Case("gpt", "ddp", lr=3e-3, steps=2000, batch=12)

PACE = 0.1
"""Of the runs that the picture compares."""
PEERS = {"powersgd": "rank=8", "torchft": "every=32 lr=0.7 momentum=0.6 delay=1"}
"""At the settings with the lowest loss. The group "peers" has the others."""
CLASSIC = "bits=32 flatten=False lr=0.7 momentum=0.9 fragments=1 overlap=False"
ISLANDS_ON_A_GPU = ((2, 12), (4, 12), (8, 12), (4, 6), (8, 3))


def _skerry(case, link="simulated", **changes):
    return replace(case, method="skerry", link=link, **changes)


def _rates(case, *factors):
    return [replace(case, lr=round(case.lr * factor, 8)) for factor in factors]


def _seeds(*cases):
    return [replace(case, seed=seed) for seed in (0, 1, 2) for case in cases]


def _tries(case, *settings):
    return [replace(case, settings=one) for one in settings]


def _bounds(ddp):
    """The two losses between which a share is measured, each at its best rate."""
    return [ddp, replace(ddp, method="lone", lr=ddp.lr / 2 if ddp == FINETUNE else ddp.lr)]


def _lone_pace(ddp, pace=0.0):
    return replace(ddp, method="lone", link="fast", pace=pace, steps=20 if pace > PACE else PACE_ONLY)


def _paces(link):
    """These methods learn the same on any link, so a short run gives their time."""
    short = replace(HEADLINE, link=link, pace=PACE)
    return [
        replace(short, steps=8 if LINKS[link].mbit < 100 else 40),
        replace(short, method="powersgd", settings=PEERS["powersgd"], steps=20),
        replace(short, method="torchft", settings=PEERS["torchft"], steps=68),
    ]


def _ablated(ddp, rounds):
    stages = ("flattening", "lengthening", "overshoot", "tuning")
    return _tries(_skerry(ddp), rounds, *(f"{rounds} without={stage}" for stage in stages))


GROUPS = {
    "links": [
        *_bounds(HEADLINE),
        *(_skerry(HEADLINE, f"{mbit}Mbit", pace=PACE, calls=True) for mbit in RATES),
        *(replace(HEADLINE, method=name, link="fast", settings=best) for name, best in PEERS.items()),
        *(case for mbit in RATES for case in _paces(f"{mbit}Mbit")),
        _lone_pace(HEADLINE, PACE),
    ],
    "long": [
        *_seeds(*_bounds(HEADLINE), *_bounds(CODE), _skerry(HEADLINE, "10Mbit"), _skerry(CODE, "10Mbit")),
        *_seeds(*(_skerry(ddp, "10Mbit", pace=PACE) for ddp in (HEADLINE, CODE))),
        *_seeds(_skerry(CODE, "metered", pace=0.025)),
        _lone_pace(CODE, PACE),
        *(replace(ddp, method="lone", link="fast") for ddp in (HEADLINE, CODE)),
        _skerry(HEADLINE, "far", pace=PACE),
    ],
    "short": [
        *_seeds(*_bounds(SHORT), *_bounds(FINETUNE), *_bounds(LORA), *_bounds(TINY)),
        *_seeds(*(_skerry(ddp, "100Mbit", pace=1.0, calls=True) for ddp in (SHORT, FINETUNE))),
        *_seeds(_skerry(SHORT, "100Mbit", pace=1.0), _skerry(LORA, "100Mbit", pace=2.0, calls=True)),
        *_seeds(_skerry(SHORT, "fast", calls=True, settings="gradients=True")),
        *_seeds(*(_skerry(TINY, link) for link in ("1Mbit", "100Mbit", "metered"))),
        *(_lone_pace(ddp, pace) for ddp, pace in ((SHORT, 1.0), (FINETUNE, 1.0), (LORA, 2.0))),
    ],
    "works": [
        *(
            case
            for ddp in (TWO_TEXTS, FOUR_TEXTS, WIDE, IMAGES, SIXTEEN, SIXTY_FOUR)
            for case in _bounds(ddp)
        ),
        _skerry(FOUR_TEXTS, "10Mbit", pace=PACE),
        *(_skerry(ddp, settings="fitted=20") for ddp in (TWO_TEXTS, WIDE, IMAGES)),
        *(case for ddp in (SIXTEEN, SIXTY_FOUR) for case in _tries(_skerry(ddp), "fitted=8", "fitted=1")),
    ],
    "rates": [
        *(case for ddp in (HEADLINE, CODE, SHORT, TINY, FINETUNE, LORA) for case in _rates(ddp, 0.5, 2)),
        *(case for ddp in (TWO_TEXTS, FOUR_TEXTS, WIDE, IMAGES, SIXTEEN) for case in _rates(ddp, 0.5, 2)),
        *_rates(SIXTY_FOUR, 0.5, 2),
        *(
            case
            for ddp in (HEADLINE, CODE, SHORT, TINY, FINETUNE, LORA)
            for case in _rates(_bounds(ddp)[1], 0.5, 2)
        ),
    ],
    "peers": [
        *_tries(replace(HEADLINE, method="nesterov"), "every=30 lr=0.8 momentum=0.3"),
        *_tries(replace(HEADLINE, method="powersgd", link="fast"), "rank=2"),
        *_tries(
            replace(HEADLINE, method="torchft", link="fast"),
            *(f"every=80 {outer} delay=1" for outer in ("lr=0.9 momentum=0.6", "lr=0.7 momentum=0.8")),
        ),
    ],
    "ablation": [
        *(case for ddp in (CODE, HEADLINE) for case in _ablated(ddp, "fitted=20")),
        *_tries(_skerry(HEADLINE), "fitted=8", "fitted=80", "fitted=160", CLASSIC),
    ],
    # One process with all the islands' sequences computes what DDP does, and spares the one GPU.
    "gpu": [
        *(_skerry(GPT, "10Mbit", device="cuda", islands=n, batch=size) for n, size in ISLANDS_ON_A_GPU),
        *(
            case
            for size in (24, 48, 96)
            for case in _rates(
                replace(GPT, link="fast", device="cuda", islands=1, batch=size), 2 / 3, 1, 1.5, 2
            )
        ),
    ],
}
