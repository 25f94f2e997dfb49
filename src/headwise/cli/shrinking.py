"""What `prune` and `compress` share: from a model's name and data files to a folder with a report."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from importlib.util import find_spec
from inspect import Signature, signature
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headwise.cli.columns import Encoding, FileColumn, LabelColumn, PairColumn, TextColumn
from headwise.cli.options import Device, Dtype, Json, Model, print_json
from headwise.cli.scoring import Data, MaxLength, MetricName, Pooling, chosen_pooling, is_first_process, processes, tell
from headwise.running.metrics import check_metric
from headwise.support.terminal import results

if TYPE_CHECKING:
    from headwise.compression.caches.report import CacheReport
    from headwise.compression.report import CompressionReport, PruningReport

_EVAL_EXAMPLES, _EVAL_TOKENS, _EVAL_IMAGES = 2000, 8192, 1024
_IMAGES, _CLIPS = 640, 576  # of --data, and more in proportion to --tokens


def target(help: str, metavar: str) -> typer.models.OptionInfo:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Target (give one)")


MaxDrop = Annotated[
    float | None, target("Lose at most these points of the measure, or percent of perplexity.", "POINTS")
]


@dataclass(frozen=True, kw_only=True)
class Job:
    """The flags of both commands."""

    model: Model
    data: Data
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the smaller model and its report.")]
    metric: MetricName = None
    evaluation: Annotated[
        Path | None, typer.Option("--eval", help="Report quality on this file. It never affects the result.")
    ] = None
    eval_limit: Annotated[
        int | None,
        typer.Option(min=1, help="The most to use from --eval (2,000 texts, 32 windows, 1,024 images or 256 clips)."),
    ] = None
    tokens: Annotated[int | None, typer.Option(min=1, help="About how many tokens of --data to calibrate on.")] = None
    max_length: MaxLength = None
    pooling: Pooling = None
    text: TextColumn = None
    pair: PairColumn = None
    label: LabelColumn = None
    file: FileColumn = None
    encoding: Encoding = None
    device: Device = "cpu"
    dtype: Dtype = "float32"
    json: Json = False

    def run(
        self,
        shrink: Callable[..., "PruningReport | CompressionReport"],
        report_name: str,
        fitted: int,
        cache_step: Callable[..., Callable[[], "CacheReport"]] | None = None,
    ) -> None:
        """`shrink` changes the model in place, and fits about `fitted` tokens unless --tokens is given."""
        from headwise.data.examples import read_examples

        check_metric(self.metric)
        files = [self.data] if self.evaluation is None else [self.data, self.evaluation]
        examples, *eval_examples = (
            read_examples(file, self.text, self.pair, self.label, self.encoding, self.file, medium=None)
            for file in files
        )

        from headwise.checkpoints import saving
        from headwise.checkpoints.loading import load_pretrained
        from headwise.data.for_task import CLIP_COST, task_batches
        from headwise.models.tasks import medium_of
        from headwise.viewer.paper import save_figure

        if is_first_process():
            saving.check_checkpoint_folder(self.output, [self.model, *files])
        with processes(self.device) as ranks:
            network, tokenizer = load_pretrained(self.model, ranks.device, self.dtype)
            saving.check_savable(network)
            prune_cache = cache_step and cache_step(network, tokenizer, examples, *eval_examples)
            amount = 3 * (self.tokens or fitted)  # others are held out or distilled on
            read = partial(task_batches, network, tokenizer, max_length=self.max_length)
            images = _CLIPS * CLIP_COST if medium_of(network) == "sound" else _IMAGES
            images = max(images, images * (self.tokens or 0) // fitted)
            # Few texts are under four tokens, so this many are enough to sample from.
            batches = read(examples, limit=amount // 4 + 1, tokens=amount, images=images)
            tell(batches.notes)
            eval_batches = None
            for found in eval_examples:
                if self.eval_limit is None:
                    eval_batches = read(found, limit=_EVAL_EXAMPLES, tokens=_EVAL_TOKENS, images=_EVAL_IMAGES)
                else:
                    eval_batches = read(found, limit=self.eval_limit, tokens=2**62)
                tell(f"--eval: {note}" for note in eval_batches.notes)
            report = shrink(
                network,
                batches.batches,
                metric=self.metric,
                eval_batches=eval_batches,
                tokens=self.tokens,
                output=chosen_pooling(network, self.pooling),
                group=ranks.group,
            )
        if not is_first_process():
            return

        result, text = {"model": self.model, **report.to_dict()}, str(report)
        if prune_cache is not None:
            cache = prune_cache()
            result["cache"], text = cache.to_dict(), f"{text}\n\nThen, with that model's cache pruned:\n{cache}"
        figures, plot = f"{report_name}.json", f"{report_name}.png"
        can_draw = find_spec("matplotlib") is not None
        with saving.checkpoint_folder(self.output, [self.model, *files]) as draft:
            saving.write_checkpoint(network, draft, tokenizer)
            (draft / figures).write_text(dumps(result, indent=2) + "\n", encoding="utf-8")
            if can_draw:
                save_figure(report.plot(), draft / plot)
        if self.json:
            print_json(result)
        else:
            results.print(text, soft_wrap=True)
        missing = f'; for {plot} too, pip install "headwise[matplotlib]"'
        tell([f"saved the model in {self.output}, with {figures}" + (f" and {plot}" if can_draw else missing)])


def with_job_flags(command: Callable[..., None]) -> Callable[..., None]:
    """typer has no groups of flags. So list a Job's fields in the signature, and pass them as the first argument."""
    shared = signature(Job).parameters
    _, *own = (each.replace(kind=each.KEYWORD_ONLY) for each in signature(command).parameters.values())

    @wraps(command)
    def run(**flags: Any) -> None:
        command(Job(**{name: flags.pop(name) for name in shared}), **flags)

    required_first = sorted([*own, *shared.values()], key=lambda each: each.default is not each.empty)
    run.__signature__ = Signature(required_first)  # type: ignore[attr-defined]
    return run
