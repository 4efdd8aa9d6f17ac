"""The chart in the manual."""

from matplotlib.figure import Figure

COLORS = ("#2a6fb0", "#e08a2b", "#5a9e6f")


def draw(speedups, file):
    """`speedups` maps each job to a ratio for each workload."""
    figure = Figure(figsize=(7.5, 6.5), layout="constrained")
    axes = figure.subplots()
    for offset, (job, ratios), color in zip((-1, 0, 1), speedups.items(), COLORS, strict=True):
        places = [row + 0.27 * offset for row in range(len(ratios))]
        bars = axes.barh(places, list(ratios.values()), 0.25, label=job, color=color)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.set_yticks(range(len(ratios)), [name.replace("`", "") for name in ratios])
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.set_xlabel("times as fast as the fastest peer (dashed line: a tie)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=120)
