"""headwise score"""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from headwise.cli.columns import Encoding, LabelColumn, PairColumn, TextColumn
from headwise.cli.options import Device, Dtype, Json, Model, print_json
from headwise.cli.scoring import Data, MaxLength, MetricName, Pooling, chosen_pooling, is_first_process, processes, tell
from headwise.running.metrics import measure_named
from headwise.support.files import check_output_file

if TYPE_CHECKING:
    from headwise.models.names import Head

# Examples, and tokens of running text. Ablation takes a pass a head.
_AMOUNTS = {"sensitivity": (512, 8192), "gradient": (512, 8192), "ablation": (64, 1024)}
_NAMED = 5


def score(
    model: Model,
    data: Data,
    method: Annotated[
        Literal["sensitivity", "gradient", "ablation"],
        typer.Option(help="sensitivity needs no labels, gradient does, and ablation is exact but slow."),
    ] = "sensitivity",
    metric: MetricName = None,
    plot: Annotated[Path | None, typer.Option(help="Draw a heat map in this .png, .svg or .pdf file.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="The most examples or windows to use (512 or 32; fewer for ablation).")
    ] = None,
    max_length: MaxLength = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="It changes speed and memory, not scores.")] = None,
    pooling: Pooling = None,
    text: TextColumn = None,
    pair: PairColumn = None,
    label: LabelColumn = None,
    encoding: Encoding = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    json: Json = False,
) -> None:
    """Say how much each head matters on your data. With --metric, by ablation: how far that falls without it."""
    from headwise.data.examples import read_examples
    from headwise.viewer.paper import check_figure_name, save_figure

    measure = None if metric is None else measure_named(metric)
    if measure is not None:
        if method == "gradient":
            raise ValueError("--metric is measured by switching each head off: leave out --method gradient")
        method = "ablation"
    if plot is not None and is_first_process():
        check_figure_name(plot)
        check_output_file(plot, [data])
    examples = read_examples(data, text, pair, label, encoding)

    from headwise.analysis.importance import score_heads
    from headwise.checkpoints.opening import load_pretrained
    from headwise.data.for_task import task_batches

    with processes(device) as ranks:
        network, tokenizer = load_pretrained(model, ranks.device, dtype)
        output = chosen_pooling(network, pooling)
        most, tokens = _AMOUNTS[method] if limit is None else (limit, 2**62)
        batches = task_batches(
            network,
            tokenizer,
            examples,
            limit=most,
            tokens=tokens,
            labels=method != "sensitivity",
            max_length=max_length,
            batch_size=batch_size,
        )
        tell([*batches.notes, f"scoring heads by {method} on {batches.examples:,} examples"])
        scores = score_heads(
            network, batches, method=method, metric=metric, output=output, progress=True, group=ranks.group
        )
    if not is_first_process():
        return

    ranked = sorted(scores, key=lambda head: -scores[head])
    if json:
        heads = {head.name: {"score": value, "rank": ranked.index(head) + 1} for head, value in scores.items()}
        how = {"method": method} | ({} if measure is None else {"measure": measure})
        print_json({"model": model, **how, "examples": batches.examples, "heads": heads})
    else:
        print(_table(scores, method.capitalize() if measure is None else f"Drop in {measure} on ablation"))
        print(f"\nMost important:  {' '.join(map(str, ranked[:_NAMED]))}")
        print(f"Least important: {' '.join(map(str, ranked[::-1][:_NAMED]))}")
    if plot is not None:
        from headwise.viewer.charts import score_map

        save_figure(score_map(scores, label=method), plot)


def _table(scores: dict["Head", float], title: str) -> str:
    """Plain text, since a table made to fit the terminal would drop digits where there are many heads."""
    largest = max(map(abs, scores.values()))
    columns = range(1 + max(head.index for head in scores))
    lines = [f"{title} of each head, as a percentage of the largest ({largest:.3g})"]
    for stack in dict.fromkeys(head.stack for head in scores):
        lines += ["", *([stack] if stack else []), "layer \\ head" + "".join(f"{index:>7}" for index in columns)]
        for layer, heads in groupby((head for head in scores if head.stack == stack), lambda head: head.layer):
            cells = {head.index: f"{100 * scores[head] / (largest or 1):.1f}" for head in heads}
            lines.append(f"{layer:>5}       " + "".join(f"{cells.get(index, '-'):>7}" for index in columns))
    return "\n".join(lines)
