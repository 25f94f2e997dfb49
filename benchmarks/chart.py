"""The bar chart of the forward table."""

from matplotlib.figure import Figure


def draw(results, path, machine):
    """`results` maps a case to (ratio, the peer that it is against)."""
    figure = Figure(figsize=(7.2, 0.3 * len(results) + 1.1), layout="constrained")
    axes = figure.subplots()
    ratios = [ratio for ratio, _ in results.values()]
    bars = axes.barh(list(results), ratios, height=0.66, color="#2a6fdb")
    axes.bar_label(bars, [f"{ratio:.2f}x  {peer}" for ratio, peer in results.values()], padding=4, fontsize=9)
    axes.axvline(1, color="#222222", linewidth=1, linestyle=(0, (3, 2)))
    axes.set_xlim(0, 1.35 * max(ratios))
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel(f"Times as fast as the fastest of four peers\n{machine}, float32", fontsize=9)
    figure.savefig(path, dpi=130, facecolor="white")
