"""headwise trace"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from headwise.cli.columns import Encoding
from headwise.cli.head_scores import NAMED, Page, as_json, check_page, ranking, table
from headwise.cli.options import Device, Dtype, HeadNames, Json, Model, print_json
from headwise.cli.scoring import tell
from headwise.support.terminal import results


def trace(
    model: Model,
    clean: Annotated[str | None, typer.Option(metavar="TEXT", help="A prompt that the model answers rightly.")] = None,
    corrupt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The same with the deciding words changed.")
    ] = None,
    answer: Annotated[str | None, typer.Option(metavar="TOKEN", help="The right next token, or class.")] = None,
    against: Annotated[str | None, typer.Option(metavar="TOKEN", help="A wrong one, whose logit is taken off.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="In place of those four: a CSV, TSV or JSON Lines file with them as columns.")
    ] = None,
    output: Page = None,
    method: Annotated[
        Literal["patch", "gradient"], typer.Option(help="patch is exact, and gradient a quick estimate of it.")
    ] = "patch",
    heads: HeadNames = None,
    exact: Annotated[bool, typer.Option("--exact", help="Add no leading space to an answer.")] = False,
    limit: Annotated[int, typer.Option(min=1, help="The most pairs to use from --data.")] = 256,
    encoding: Encoding = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    json: Json = False,
) -> None:
    """Say which heads produce an answer: how far each restores it when patched from the clean run into the corrupt."""
    from headwise.data.prompts import Prompts, read_prompts
    from headwise.models.names import split_names

    check_page(output, [data] if data else [])
    if data is not None and (clean, corrupt, answer, against) == (None,) * 4:
        pairs, notes = read_prompts(data, limit, encoding)
    elif data is None and clean and corrupt and answer:
        pairs, notes = [Prompts(clean, corrupt, answer, against)], []
    else:
        raise ValueError("give --clean, --corrupt and --answer, none of them empty; or else --data alone")
    names = None if heads is None else split_names(heads)

    from headwise.analysis.causes.answers import CaseReader, trace_cases
    from headwise.analysis.causes.trace import tracing
    from headwise.checkpoints.loading import load_pretrained
    from headwise.support.progress import Progress
    from headwise.viewer.view import view

    network, tokenizer = load_pretrained(model, device, dtype)
    with tracing(network, method, names, Progress(True)) as tracer:
        reader = CaseReader(tracer.runner, tokenizer, exact=exact)
        cases = [reader.case(pair) for pair in pairs]
        tell([*notes, *reader.notes])
        effects, on_clean, on_corrupt = trace_cases(tracer, cases)
    measure = "logit difference" if pairs[0].against else "logit"
    if on_clean <= on_corrupt:
        tell([f"the {measure} is no higher on the clean prompt than on the corrupt one: are the two swapped?"])
    if json:
        how = {"model": model, "method": method, "measure": measure, "examples": len(pairs)}
        print_json({**how, "clean": on_clean, "corrupt": on_corrupt, "heads": as_json(effects, "effect")})
    else:
        title = f"Effect of each head on the {measure}, which is {on_clean:.2f} clean and {on_corrupt:.2f} corrupt"
        ranked = ranking(effects)
        lines = [
            table(effects, title, lambda effect: f"{round(effect, 2) + 0:.2f}"),
            f"\nMost for the answer: {' '.join(str(head) for head in ranked[:NAMED] if effects[head] > 0)}",
            f"Most against it:     {' '.join(str(head) for head in ranked[::-1][:NAMED] if effects[head] < 0)}",
        ]
        results.print(*lines, sep="\n", soft_wrap=True)
    if output is not None:
        page = view(network, pairs[0].clean, tokenizer=tokenizer, heads=names, scores=effects, score_label="effect")
        tell([f"wrote {page.save(output)}"])
