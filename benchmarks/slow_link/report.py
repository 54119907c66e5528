"""The results as tables and as a picture."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from benchmarks.slow_link.cases import GPT

NAMES = {
    "skerry": "Skerry",
    "torchft": "torchft DiLoCo",
    "powersgd": "DDP + PowerSGD",
    "ddp": "DDP",
    "muon": "DDP + Muon",
    "lone": "No exchange",
}
COLOURS = {"skerry": "#0b6bcb", "torchft": "#2a9d8f", "powersgd": "#e08a1e", "ddp": "#444", "muon": "#a45ab5"}
SETTLING = 3
"""Steps left out of a pace: they hold start-up work, and PowerSGD does not compress in them."""
WINDOW = 40
"""Steps that the picture averages over."""


def pace(result):
    """Seconds a step on the first host."""
    times = result.records[0].times
    return (times[-1] - times[SETTLING]) / (len(times) - 1 - SETTLING)


def _loss(results):
    return fmean(result.records[0].validation_loss for result in results)


def _sent(results):
    return fmean(fmean(result.sent) for result in results)


def _by_setting(results):
    """The complete runs, with those that differ only in their seed together."""
    settings = defaultdict(list)
    for result in results:
        if result.records[0].validation_loss is not None:
            settings[replace(result.case, seed=0)].append(result)
    return settings


def _tuned(settings, case, method):
    """The runs of `method` at its best rate, with the same work and the same total batch as `case`."""

    def size(c):
        return c.work, c.device, c.steps, c.islands * c.batch

    rivals = [runs for c, runs in settings.items() if c.method == method and size(c) == size(case)]
    return min(rivals, key=lambda runs: _loss(runs[:1]), default=None)


def _markdown(header, rows):
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]
    )


def _row(case, runs, ddp):
    records = [record for run in runs for record in run.records]
    seeds = {run.case.seed for run in runs}
    same_seeds = [run for run in ddp or [] if run.case.seed in seeds]
    return [
        case.work if case.device == "cpu" else f"{case.work}, on a GPU",
        f"{case.islands} x {case.batch}",
        NAMES[case.method] + (f", every={case.every}" if case.every else ""),
        case.link,
        f"{case.lr:g}",
        len(runs),
        f"{_loss(runs):.4f}",
        f"{_loss(runs) / _loss(same_seeds) - 1:+.1%}" if same_seeds else "",
        f"{fmean(len(record.losses) for record in records) / case.steps:.1%}",
        f"{_sent(runs) / 1e6:,.2f}",
        f"{max(max(run.sent) for run in runs) / 1e6:,.2f}",
        f"{_sent(ddp) / _sent(runs):,.0f}x" if ddp and ddp[0].case.islands == case.islands else "",
        f"{min(1 - r.waited / r.times[-1] for r in records):.1%}" if case.method == "skerry" else "",
        f"{fmean(run.records[0].seconds for run in runs):.0f}",
    ]


def table(results):
    settings = _by_setting(results)
    order = sorted(
        settings, key=lambda c: (c.device, c.work, c.islands * c.batch, c.islands, c.method, c.link, c.lr)
    )
    header = "Work|Islands x batch|Method|Link|Rate|Seeds|Loss|Against DDP|Steps trained|MB sent a host|Most"
    header += "|Fewer bytes|Least busy|Seconds"
    learning = [_row(case, settings[case], _tuned(settings, case, "ddp")) for case in order]
    paces = [
        [NAMES[r.case.method], r.case.link, r.case.steps, r.case.seed, f"{pace(r) * 1000:,.1f}"]
        for r in _paced(results)
    ]
    tables = [(header.split("|"), learning), (["Method", "Link", "Steps", "Seed", "ms a step"], paces)]
    return "\n\n".join(_markdown(*parts) for parts in tables)


def _paced(results):
    """The headline's runs whose times mean something."""
    headline = [r for r in results if (r.case.work, r.case.islands, r.case.device) == (GPT.work, 2, "cpu")]
    return [r for r in headline if r.case.link != "fast" or r.case.method == "lone"]


def _curve(runs, paced):
    """The median run's times and smoothed losses. One from the fast link is paced by a short slow one."""
    run = sorted(runs, key=pace)[len(runs) // 2]
    times = run.records[0].times
    if run.case.link == "fast":
        like = "ddp" if run.case.method == "muon" else run.case.method  # They send the same bytes.
        short = [r for r in paced if r.case.method == like]
        if not short:
            return None
        times = [pace(short[0]) * (step + 1) for step in range(len(times))]
    losses = [fmean(step) for step in zip(*(record.losses for record in run.records), strict=False)]
    ends = range(len(losses), WINDOW - 1, -WINDOW)
    return [times[end - 1] for end in ends], [fmean(losses[end - WINDOW : end]) for end in ends]


def _amount(size):
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def draw(results, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("No picture: it needs `pip install matplotlib`.")
        return
    settings = _by_setting(r for r in results if r.case.link != "far" and r.case.islands == GPT.islands)
    figure = Figure(figsize=(9, 4.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    for method, colour in COLOURS.items():
        runs = _tuned(settings, GPT, method)
        if runs and (curve := _curve(runs, _paced(results))):
            label = f"{NAMES[method]}: validation loss {_loss(runs):.3f}, {_amount(_sent(runs))} sent"
            style = "--" if runs[0].case.link == "fast" else "-"
            axes.plot(*curve, style, color=colour, label=label, lw=2.4 if method == "skerry" else 1.5)
            axes.plot(curve[0][0], curve[1][0], "o", color=colour)
    if not axes.lines:
        return
    axes.set(xscale="log", ylabel="Training loss", ylim=(1.3, 3.3))
    axes.set_xlabel("Wall time (dashed: losses from a fast link, at the pace of a short run at 10 Mbit/s)")
    axes.set_xticks([1, 10, 60, 600, 3600], ["1 s", "10 s", "1 min", "10 min", "1 h"])
    axes.set_title("2,000 steps of a 0.8M-parameter GPT on two hosts, 10 Mbit/s apart", loc="left")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", fontsize=9, ncols=2)
    figure.savefig(path)
    print(f"Drew {path}")
