"""Every run that the benchmark makes."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Link:
    mbit: int | None = None
    round_trip_ms: int = 0
    loss_percent: float = 0


LINKS = {"fast": Link(), "slow": Link(10), "far": Link(10, round_trip_ms=100, loss_percent=1)}


@dataclass(frozen=True)
class Case:
    work: str
    method: str
    lr: float
    steps: int
    batch: int
    """Sequences or images a step, on each island."""
    islands: int = 2
    link: str = "fast"
    seed: int = 0
    device: str = "cpu"
    """With "cuda", all hosts share one GPU."""
    every: int | None = None
    """Skerry's setting, where it is not left to the default."""

    @property
    def name(self):
        shape = f"{self.islands}x{self.batch}x{self.steps}"
        name = f"{self.work}-{self.method}-{shape}-{self.link}-lr{self.lr:g}-seed{self.seed}"
        name += f"-every{self.every}" if self.every else ""
        return name if self.device == "cpu" else f"{name}-{self.device}"


GPT = Case("gpt", "ddp", lr=3e-3, steps=2000, batch=12)
SKERRY = replace(GPT, method="skerry", link="slow")
CODE = Case("code", "ddp", lr=1e-3, steps=1000, batch=6)
IMAGES = Case("images", "ddp", lr=3e-3, steps=2000, batch=32)
WORDS = Case("words", "ddp", lr=5e-4, steps=1000, batch=6)
SEEDS = (0, 1, 2)
ISLANDS_ON_A_GPU = ((2, 12), (4, 12), (8, 12), (4, 6), (8, 3))


def _tuned(case, *rates):
    return [replace(case, lr=lr) for lr in rates]


def _against_ddp(ddp, *other_rates):
    """DDP at several rates, and Skerry at the rate of `ddp`. The report compares it with DDP's best."""
    return [*_tuned(ddp, ddp.lr, *other_rates), replace(ddp, method="skerry", link="slow")]


# Methods that exchange at every step learn the same on any link, and would take hours on a slow one. So
# their loss comes from a fast link, and their pace from the short runs.
GROUPS = {
    "headline": [
        *_tuned(GPT, 2e-3, 4.5e-3),
        *(replace(case, seed=seed) for seed in SEEDS for case in (GPT, SKERRY)),
        *_tuned(replace(GPT, method="muon"), 3e-3, 6e-3),
        replace(GPT, method="powersgd"),
        replace(GPT, method="torchft", link="slow"),
        replace(SKERRY, link="far"),
    ],
    "pace": [
        replace(GPT, method="lone", steps=200),
        replace(GPT, link="slow", steps=8),
        replace(GPT, method="powersgd", link="slow", steps=100),
    ],
    "islands": [
        replace(SKERRY, islands=4, batch=6),
        replace(SKERRY, islands=8, batch=3),
        replace(SKERRY, islands=8, batch=3, every=56),
        *_against_ddp(replace(GPT, islands=4), 4.5e-3, 6e-3, 9e-3),
        *_against_ddp(replace(GPT, islands=8), 2e-3, 4.5e-3),
    ],
    # One process with all the islands' sequences computes what DDP does, and spares the one GPU.
    "gpu": [
        *(replace(SKERRY, device="cuda", islands=n, batch=size) for n, size in ISLANDS_ON_A_GPU),
        *(
            case
            for size in (24, 48, 96)
            for case in _tuned(replace(GPT, device="cuda", islands=1, batch=size), 2e-3, 3e-3, 4.5e-3, 6e-3)
        ),
        *_tuned(replace(CODE, device="cuda", islands=1, batch=12), 5e-4, 1e-3, 2e-3),
        replace(CODE, device="cuda", method="skerry", link="slow"),
    ],
    "others": [
        *_against_ddp(CODE, 5e-4, 2e-3),
        *_against_ddp(WORDS, 2.5e-4, 1e-3),
        *_against_ddp(IMAGES, 1e-3, 1e-2),
        *(case for seed in SEEDS[1:] for case in _against_ddp(replace(IMAGES, seed=seed))),
        *_against_ddp(Case("finetune", "ddp", lr=2.5e-5, steps=400, batch=2), 1e-5, 1e-4),
    ],
}
