"""The headline's training loss against wall time."""

from statistics import fmean

from benchmarks.slow_link.cases import HEADLINE
from benchmarks.slow_link.report import NAMES, by_setting, ddp_bytes, loss, pace, sent, tuned

COLOURS = {"skerry": "#0b6bcb", "torchft": "#2a9d8f", "powersgd": "#e08a1e", "ddp": "#444", "lone": "#a45ab5"}
WINDOW = 50
"""Steps that the picture averages over."""


def _curve(run, results):
    """Times and smoothed losses. A run that was not on the slow link is paced by a short one that was."""
    times = run.records[0].times
    if run.case.link != "slow":
        like = (run.case.work, run.case.optimizer, run.case.method, run.case.settings, "slow")
        short = [
            r
            for r in results
            if (r.case.work, r.case.optimizer, r.case.method, r.case.settings, r.case.link) == like
        ]
        if not short:
            return None
        times = [pace(short[0]) * (step + 1) for step in range(run.case.steps)]
    losses = [fmean(step) for step in zip(*(record.losses for record in run.records), strict=False)]
    ends = range(len(losses), WINDOW - 1, -WINDOW)
    return [times[end - 1] for end in ends], [fmean(losses[end - WINDOW : end]) for end in ends]


def _label(run):
    size = sent([run]) if run.sent else ddp_bytes(run) * (run.case.method == "ddp")
    amount = f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
    return f"{NAMES[run.case.method]}: held-out loss {loss([run]):.3f}" + f", {amount} sent" * bool(size)


def draw(results, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("No picture: it needs `pip install matplotlib`.")
        return
    settings = by_setting(r for r in results if r.case.method != "skerry" or r.case.link == "slow")
    figure = Figure(figsize=(9, 4.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    for method, colour in COLOURS.items():
        runs = tuned(settings, HEADLINE, method)
        if runs and (curve := _curve(runs[0], results)):
            style = "-" if runs[0].case.link == "slow" else "--"
            axes.plot(
                *curve, style, color=colour, label=_label(runs[0]), lw=2.4 if method == "skerry" else 1.5
            )
            axes.plot(curve[0][0], curve[1][0], "o", color=colour)
    if not axes.lines:
        return
    axes.set(xscale="log", ylabel="Training loss", xlim=(4, None), ylim=(None, 2.6))
    axes.set_xlabel(
        "Wall time (dashed: losses from a run with no slow link, at the pace of a short one with it)"
    )
    axes.set_xticks([10, 60, 600, 3600], ["10 s", "1 min", "10 min", "1 h"])
    axes.set_title(
        "A small Llama learns Python with Muon, on two hosts 10 Mbit/s apart (first seed)", loc="left"
    )
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", fontsize=9, ncols=2)
    figure.savefig(path)
    print(f"Drew {path}")
