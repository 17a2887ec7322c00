"""`asrloss decode`."""

import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from asrloss import NGram
from asrloss._distributed import is_main, world_size
from asrloss._files import atomic_write
from asrloss.data._batches import progress
from asrloss.data._splits import split_cuts, split_texts
from asrloss.evaluation._inputs import Inputs
from asrloss.evaluation._listing import as_field
from asrloss.evaluation._output import (
    check_empty,
    describe,
    in_order,
    output_folder,
    summarise,
    write_decoded,
    write_lines,
    write_summary,
)
from asrloss.evaluation._search import SavedSearch, Search, word_lexicon, word_lm
from asrloss.evaluation._system import System, find_checkpoints, load_system
from asrloss.evaluation._transcribe import Request, transcribe
from asrloss.training._evaluation import loss_summary
from asrloss.training._run_folder import CHECKPOINT, DEFAULT_ROOT


def decode(
    inputs: Inputs,
    request: Request,
    out: Path | None,
    report: Callable[[str], None],
    *,
    last: int | None = None,
    average: bool = False,
    posteriors: bool = False,
) -> None:
    """Decode the audio files, or else the test set, and write the results to a folder."""
    if posteriors and world_size() > 1:
        raise ValueError("--posteriors writes one file from one process; start it without torchrun")
    report = report if is_main() else lambda line: None
    check_empty(out)
    checkpoints = find_checkpoints(inputs.models, last)
    system = load_system(checkpoints, inputs.overrides, average)
    cuts = inputs.cuts(system.config)
    search = _search(system, checkpoints, inputs.overrides, report)

    folder = output_folder(out, DEFAULT_ROOT / "decode")
    with ExitStack() as stack:
        dump = None
        if posteriors:
            file = stack.enter_context(atomic_write(folder / "posteriors.npz"))
            dump = stack.enter_context(zipfile.ZipFile(file, "w"))
        result = transcribe(search, progress(cuts, system.config, "decoding"), request, dump)
    if not is_main():
        return
    if posteriors:
        write_lines(folder / "columns.txt", system.columns)
    if average:
        system.first.save(folder / CHECKPOINT)
        search.save(folder)
    write_decoded(folder, result)
    summary = summarise(search, result)
    if request.scored:
        summary["objective"] = loss_summary(result)["objective"]
    names = [str(path.resolve()) for path in checkpoints]
    settings = {"checkpoints": names, "average": average, "rank": request.rank}
    write_summary(folder, {**summary, **settings})

    if not request.scored:
        for row in in_order(result):
            report(" ".join([as_field(row["id"]), *row["hypothesis"]]))
    for line in describe(summary):
        report(line)
    report(f"Wrote {folder}")


def _search(
    system: System, checkpoints: list[Path], overrides: list[str], report: Callable[[str], None]
) -> Search:
    """The run's own LM and weights where they still apply; otherwise they come from the corpus."""
    config, settings = system.config, system.config.decode
    run = checkpoints[0].parent
    saved = SavedSearch.load(run)
    overridden = {override.partition("=")[0] for override in overrides}
    has_corpus = config.corpus.exists()
    lexicon = word_lexicon(system)
    if saved and saved.lm and saved.names_lm_of(settings) and "data.train" not in overridden:
        lm: NGram | None = saved.lm
    elif has_corpus or settings.lm is not None or settings.lm_order == 0:
        lm = word_lm(config, lexicon, split_texts(config, config.data.train))
    else:
        report(f"Decoding with no LM, since {config.corpus} is gone; corpus=DIR says where it is")
        lm = None
    search = Search(system, lexicon, lm)

    if len(search.grid) == 1:
        return search
    if saved is not None and saved.dev_wer is not None:
        is_same = saved.settings == settings and checkpoints == [run / CHECKPOINT]
        if is_same and not overridden & {"data.train", "data.dev"}:
            search.use(saved.weights, saved.dev_wer)
            return search
        if saved.names_lm_of(settings) and saved.weights in search.grid:
            search.use(saved.weights)  # They stand if there is no dev set to choose on.
    if has_corpus and config.data.dev:
        search.tune(progress(split_cuts(config, config.data.dev), config, "choosing weights"))
    return search
