"""headwise score"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from headwise.cli.columns import Encoding, FileColumn, LabelColumn, PairColumn, TextColumn
from headwise.cli.head_scores import NAMED, Page, as_json, check_page, ranking, table
from headwise.cli.options import Device, Dtype, Json, Model, print_json
from headwise.cli.scoring import Data, MaxLength, MetricName, Pooling, chosen_pooling, is_first_process, processes, tell
from headwise.running.metrics import ERROR_RATES, measure_named
from headwise.support.files import check_output_file
from headwise.support.terminal import results

# Examples, tokens of running text, and images. Ablation takes a pass a head.
_AMOUNTS = {"sensitivity": (512, 8192, 128), "gradient": (512, 8192, 128), "ablation": (64, 1024, 32)}
_PAGE_TOKENS = 64


def score(
    model: Model,
    data: Data,
    method: Annotated[
        Literal["sensitivity", "gradient", "ablation"],
        typer.Option(help="sensitivity needs no labels, gradient does, and ablation is exact but slow."),
    ] = "sensitivity",
    metric: MetricName = None,
    page: Page = None,
    plot: Annotated[Path | None, typer.Option(help="Draw a heat map in this .png, .svg or .pdf file.")] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, help="The most to use (512 texts, 128 images, or 32 windows or clips; fewer for ablation)."
        ),
    ] = None,
    max_length: MaxLength = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="It changes speed and memory, not scores.")] = None,
    pooling: Pooling = None,
    text: TextColumn = None,
    pair: PairColumn = None,
    label: LabelColumn = None,
    file: FileColumn = None,
    encoding: Encoding = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    json: Json = False,
) -> None:
    """Say how much each head matters on your data. With --metric, by ablation: how far that falls without it."""
    from headwise.data.examples import joined, read_examples
    from headwise.viewer.paper import check_figure_name, save_figure

    measure = None if metric is None else measure_named(metric)
    if measure is not None:
        if method == "gradient":
            raise ValueError("--metric is measured by switching each head off: leave out --method gradient")
        method = "ablation"
    if plot is not None and is_first_process():
        check_figure_name(plot)
        check_output_file(plot, [data])
    check_page(page if is_first_process() else None, [data])
    examples = read_examples(data, text, pair, label, encoding, file, medium=None)

    from headwise.analysis.importance import score_heads
    from headwise.checkpoints.loading import load_pretrained
    from headwise.data.for_task import examples_for, task_batches

    with processes(device) as ranks:
        network, tokenizer = load_pretrained(model, ranks.device, dtype)
        output = chosen_pooling(network, pooling)
        examples = examples_for(network, examples)
        for written in filter(None, (plot, page) if is_first_process() else ()):
            check_output_file(written, examples.files())
        most, tokens, images = _AMOUNTS[method] if limit is None else (limit, 2**62, None)
        batches = task_batches(
            network,
            tokenizer,
            examples,
            limit=most,
            tokens=tokens,
            images=images,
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

    if json:
        how = {"method": method} | ({} if measure is None else {"measure": measure})
        print_json({"model": model, **how, "examples": batches.examples, "heads": as_json(scores, "score")})
    else:
        ranked, largest = ranking(scores), max(map(abs, scores.values()))
        change = "Rise" if measure in ERROR_RATES else "Drop"
        title = method.capitalize() if measure is None else f"{change} in {measure} on ablation"
        title += f" of each head, as a percentage of the largest ({largest:.3g})"
        lines = [
            table(scores, title, lambda value: f"{100 * value / (largest or 1):.1f}"),
            f"\nMost important:  {' '.join(map(str, ranked[:NAMED]))}",
            f"Least important: {' '.join(map(str, ranked[::-1][:NAMED]))}",
        ]
        results.print(*lines, sep="\n", soft_wrap=True)
    if page is not None:
        from headwise.viewer.view import view

        first = joined(examples.first.text) if examples.medium == "text" else examples.file_of(examples.first)
        length = min(max_length or _PAGE_TOKENS, _PAGE_TOKENS)
        made = view(network, first, tokenizer=tokenizer, max_length=length, scores=scores, score_label=method)
        tell([f"wrote {made.save(page)}"])
    if plot is not None:
        from headwise.viewer.charts import score_map

        save_figure(score_map(scores, label=method), plot)
