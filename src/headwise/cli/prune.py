"""headwise prune"""

from importlib.util import find_spec
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from headwise.cli.columns import Encoding, LabelColumn, PairColumn, TextColumn
from headwise.cli.options import Device, Dtype, Json, Model, print_json
from headwise.cli.scoring import Data, MaxLength, MetricName, Pooling, chosen_pooling, is_first_process, processes, tell
from headwise.pruning.targets import DEFAULT_TOKENS, check_target
from headwise.running.metrics import check_metric

_REPORT, _PLOT = "pruning.json", "pruning.png"
_EVAL_EXAMPLES, _EVAL_TOKENS = 2000, 8192


def _target(help: str, metavar: str) -> typer.models.OptionInfo:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Target (give one)")


def prune(
    model: Model,
    data: Data,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the pruned model and its report.")],
    keep: Annotated[float | None, _target("Keep this share of the heads, such as 0.5.", "SHARE")] = None,
    max_drop: Annotated[
        float | None, _target("Lose at most these points of the measure, or percent of perplexity.", "POINTS")
    ] = None,
    speedup: Annotated[float | None, _target("Run this many times as fast here, such as 1.2.", "RATIO")] = None,
    metric: MetricName = None,
    evaluation: Annotated[
        Path | None, typer.Option("--eval", help="Report quality on this file. It never affects the result.")
    ] = None,
    eval_limit: Annotated[
        int | None, typer.Option(min=1, help="The most examples or windows to use from --eval (2,000 or 32).")
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, help=f"About how many tokens of --data to use ({DEFAULT_TOKENS:,}).")
    ] = None,
    repair: Annotated[bool, typer.Option(help="Refit the output projections.")] = True,
    max_length: MaxLength = None,
    pooling: Pooling = None,
    text: TextColumn = None,
    pair: PairColumn = None,
    label: LabelColumn = None,
    encoding: Encoding = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    json: Json = False,
) -> None:
    """Remove the heads that a model needs least, repair the rest, and save the smaller model."""
    from headwise.data.examples import read_examples

    check_target(keep, max_drop, speedup, as_flags=True)
    check_metric(metric)
    files = [data] if evaluation is None else [data, evaluation]
    examples, *eval_examples = (read_examples(file, text, pair, label, encoding) for file in files)

    from headwise.checkpoints.loading import narrowest_dtype
    from headwise.checkpoints.opening import load_pretrained
    from headwise.checkpoints.saving import check_checkpoint_folder, check_savable, checkpoint_folder, write_checkpoint
    from headwise.data.for_task import task_batches
    from headwise.pruning.prune import prune as prune_model
    from headwise.viewer.paper import save_figure

    if is_first_process():
        check_checkpoint_folder(output, [model, *files])
    with processes(device) as ranks:
        network, tokenizer = load_pretrained(model, ranks.device, dtype)
        check_savable(network)
        stored = narrowest_dtype(network)
        amount = tokens or DEFAULT_TOKENS
        # Few texts are under four tokens, so this many are enough to sample from.
        batches = task_batches(
            network, tokenizer, examples, limit=amount // 4 + 1, tokens=amount, max_length=max_length
        )
        tell(batches.notes)
        eval_batches = None
        for found in eval_examples:
            most, most_tokens = (_EVAL_EXAMPLES, _EVAL_TOKENS) if eval_limit is None else (eval_limit, 2**62)
            eval_batches = task_batches(
                network, tokenizer, found, limit=most, tokens=most_tokens, max_length=max_length
            )
            tell(f"--eval: {note}" for note in eval_batches.notes)
        report = prune_model(
            network,
            batches.batches,
            keep=keep,
            max_drop=max_drop,
            speedup=speedup,
            metric=metric,
            eval_batches=eval_batches,
            tokens=tokens,
            repair=repair,
            output=chosen_pooling(network, pooling),
            group=ranks.group,
        )
    if not is_first_process():
        return

    result = {"model": model, **report.to_dict()}
    can_draw = find_spec("matplotlib") is not None
    with checkpoint_folder(output, [model, *files]) as draft:
        write_checkpoint(network.to(stored), draft, tokenizer)
        (draft / _REPORT).write_text(dumps(result, indent=2) + "\n", encoding="utf-8")
        if can_draw:
            save_figure(report.plot(), draft / _PLOT)
    if json:
        print_json(result)
    else:
        print(report)
    missing = f'; for {_PLOT} too, pip install "headwise[matplotlib]"'
    tell([f"saved the model in {output}, with {_REPORT}" + (f" and {_PLOT}" if can_draw else missing)])
