"""Turns predictions into advice, and the commands that follow it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

from skerry.errors import SetupError
from skerry.log import printable
from skerry.protocol.schedule import GRADIENT_BITS, GRADIENTS_MAY_TAKE, USUAL_RATE
from skerry.tools.doctor.display import show_table
from skerry.tools.doctor.predict import (
    Memory,
    Prediction,
    Site,
    Wire,
    Wires,
    Workload,
    form_islands,
    island_step,
    predict_ddp,
    predict_gradients,
    predict_memory,
    predict_rounds,
    predict_site,
    slowest,
    wire_between,
)
from skerry.tools.doctor.report import Host, Report
from skerry.units import show_bytes, show_count, show_rate, show_seconds

_GLOBAL_PORT = 29300
_WORTH_IT = 0.9
"""Other sites must cut the time at least to this share. The predictions are no more exact than that."""


@dataclass(frozen=True)
class Advice:
    choice: Literal["one-site", "ddp", "skerry"]
    parameters: float
    steps: int
    one_host_step_seconds: float
    mbit_per_s: float
    """The slowest link."""
    one_site: Prediction
    ddp: Prediction
    gradients: Prediction
    skerry: Prediction
    """With rounds."""
    islands: list[list[str]]
    advice: list[str]
    commands: list[str]
    memory: Memory
    version: int = 1

    def as_text(self) -> str:
        alone = self.one_site
        rows = [
            ("predicted", "step", "sent a step", "of DDP's gain", "time to the same loss"),
            ("one site", show_seconds(alone.step_seconds), "", "", show_seconds(alone.seconds_to_loss)),
        ]
        rounds = f"Skerry, rounds of {self.skerry.steps_per_round:,}"
        for name, one in (("DDP", self.ddp), ("Skerry, gradients", self.gradients), (rounds, self.skerry)):
            costs = (show_seconds(one.step_seconds), show_bytes(one.bytes_per_step))
            rows.append((name, *costs, f"{one.share:.0%}", show_seconds(one.seconds_to_loss)))
        given = (
            f"{show_count(self.parameters)} parameters; {self.steps:,} steps on one host; "
            f"slowest link {show_rate(self.mbit_per_s * 1e6)}."
        )
        paragraphs = ("\n".join(map(printable, lines)) for lines in (self.advice, self.commands))
        memory = (
            f"On an island of {self.memory.ranks} rank{'s' * (self.memory.ranks > 1)}, Skerry adds about "
            f"{show_bytes(self.memory.rank_bytes)} of memory to each rank, and "
            f"{show_bytes(self.memory.link_bytes)} to the first host."
        )
        return "\n\n".join((given, show_table(rows, left=1), memory, *paragraphs))


def read_wires(report: Report, typed: Wire | None) -> tuple[list[Host], Wires]:
    """A report's hosts and links. A typed link stands for every pair that was not measured."""
    hosts = {host.name: host for host in report.hosts}
    wires: dict[frozenset[str], Wire] = {}
    for link in report.links:
        for name in (link.source, link.target):
            hosts.setdefault(name, Host(name, name))
        if link.source != link.target:
            pair, wire = (
                frozenset((link.source, link.target)),
                Wire(link.mbit_per_s * 1e6, link.rtt_ms / 1000),
            )
            wires[pair] = slowest([wire, wires.get(pair, wire)])
    if typed:
        wires = {frozenset(pair): typed for pair in combinations(hosts, 2)} | wires
    if not wires:
        raise SetupError(
            "The doctor's report has no measured link. Run `skerry doctor --json` on two or more hosts, "
            "or type the link: --link 1Gbit."
        )
    return list(hosts.values()), wires


def make_plan(
    job: Workload, hosts: Sequence[Host], wires: Wires, script: str, global_addr: str | None = None
) -> Advice:
    names, worst = [host.name for host in hosts], slowest(list(wires.values()))
    islands = form_islands(job, names, wires)
    # Where one island will do, the table still shows what an island a host would give.
    compared = islands if len(islands) > 1 else [[name] for name in names]
    between = wire_between(compared, wires)
    if between is None:
        raise SetupError(
            f"The doctor could not measure a link from {printable(names[0])} to every other host. "
            "Mend its findings, or type a rate for the missing links: --link 1Gbit."
        )
    by_name = {host.name: host for host in hosts}
    sites = [
        Site(len(each), sum(by_name[name].ranks for name in each), island_step(job, each, wires))
        for each in compared
    ]
    best = max(sites, key=lambda site: site.speed)
    alone, ddp = predict_site(job, best), predict_ddp(job, names, worst)
    gradients, rounds = predict_gradients(job, sites, between), predict_rounds(job, sites, between)
    quickest = min(gradients, rounds, key=lambda way: way.seconds_to_loss)
    choice: Literal["one-site", "ddp", "skerry"]
    if len(islands) == 1 or ddp.seconds_to_loss <= min(
        quickest.seconds_to_loss, _WORTH_IT * alone.seconds_to_loss
    ):
        choice, islands, advice = "ddp", [names], _for_ddp(ddp, alone)
    elif quickest.seconds_to_loss > _WORTH_IT * alone.seconds_to_loss:
        choice, islands = "one-site", [compared[sites.index(best)]]
        advice = _for_one_site(job, islands[0], rounds)
    else:
        choice, advice = "skerry", _for_skerry(islands, quickest, alone)
        advice += _for_gradients(gradients, alone) if quickest is gradients else []
    return Advice(
        choice=choice,
        parameters=job.parameters,
        steps=job.steps,
        one_host_step_seconds=min(job.step_seconds.values()),
        mbit_per_s=worst.bits_per_second / 1e6,
        one_site=alone,
        ddp=ddp,
        gradients=gradients,
        skerry=rounds,
        islands=islands,
        advice=advice,
        commands=_commands([[by_name[name] for name in island] for island in islands], script, global_addr),
        memory=predict_memory(job, min(site.ranks for site in sites)),
    )


def _sooner(way: Prediction, alone: Prediction) -> str:
    return f"the loss of one site {alone.seconds_to_loss / way.seconds_to_loss:.1f} times sooner"


def _for_ddp(ddp: Prediction, alone: Prediction) -> list[str]:
    return [
        f"Plain DDP is the right choice: it reaches {_sooner(ddp, alone)}.",
        "Keep the hosts in one island. All ports must be open between them. DDP's traffic is unencrypted.",
        "Across a network that you do not trust, use islands with method=skerry.Method.exact().",
    ]


def _for_one_site(job: Workload, island: list[str], rounds: Prediction) -> list[str]:
    return [
        f"Another site is not worth it: train on {' + '.join(island)} alone.",
        f"Gradients are too slow on this link, and rounds would lengthen to {rounds.steps_per_round:,} steps "
        f"in a run of {job.steps:,}. A longer run, a faster link or more work a step would change that.",
    ]


def _for_skerry(islands: list[list[str]], way: Prediction, alone: Prediction) -> list[str]:
    return [
        f"Use Skerry with {len(islands)} islands: {' | '.join(' + '.join(island) for island in islands)}.",
        f"It reaches {_sooner(way, alone)}, and sends {show_bytes(way.bits_per_second * 3600 / 8)} an hour.",
    ]


def _for_gradients(way: Prediction, alone: Prediction) -> list[str]:
    advice = ["Exchange gradients: a loop of your own calls diloco.average_gradients() after backward()."]
    if way.bits_per_second > USUAL_RATE or way.step_seconds > (1 + GRADIENTS_MAY_TAKE) * alone.step_seconds:
        advice.append(
            "That sends more or waits longer than Skerry would unasked, "
            f"so pass method=skerry.Method(gradients=True, bits={GRADIENT_BITS:g})."
        )
    return advice


def _commands(islands: list[list[Host]], script: str, global_addr: str | None) -> list[str]:
    lines, first = [], islands[0][0]
    if len(islands) > 1:
        lines += [
            f"# Open port {_GLOBAL_PORT} on {first.name}. The script calls skerry.init() and "
            "skerry.DiLoCo(model).",
            "# Run `skerry token` once, and on every host: export SKERRY_TOKEN=<what it printed>",
        ]
    for index, island in enumerate(islands):
        run = [f"GLOBAL_ADDR={shlex.quote(global_addr or first.address)}", f"GLOBAL_PORT={_GLOBAL_PORT}"]
        run += [f"GLOBAL_WORLD_SIZE={len(islands)}", f"GLOBAL_RANK={index}"]
        for node, host in enumerate(island):
            words = ["torchrun", f"--nproc-per-node={host.ranks}"]
            if len(island) > 1:
                words += [
                    f"--nnodes={len(island)}",
                    f"--node-rank={node}",
                    f"--master-addr={island[0].address}",
                ]
            command = shlex.join([*words, script])
            lines += [f"# On {host.name}:", " ".join([*run, command]) if len(islands) > 1 else command]
    return lines
