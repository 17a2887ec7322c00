"""`asrloss decode`."""

import zipfile
from contextlib import ExitStack
from pathlib import Path

from asrloss._distributed import Report, is_main, shared, world_size
from asrloss._files import atomic_write
from asrloss.evaluation._formats import check_empty, write_lines
from asrloss.evaluation._inputs import Inputs
from asrloss.evaluation._system import find_checkpoints
from asrloss.evaluation._transcriber import Transcriber
from asrloss.evaluation._transcription import Options, Transcription, describe
from asrloss.training._run_folder import CHECKPOINT, output_folder


def run_decoding(inputs: Inputs, options: Options, out: Path | None, report: Report) -> None:
    """Decode the audio files, or else the test set, and write the results to a folder."""
    if options.posteriors and world_size() > 1:
        raise ValueError("--posteriors writes one file from one process; start it without torchrun")
    check_empty(out)
    checkpoints = find_checkpoints(inputs.models, options.last)
    transcriber = Transcriber(checkpoints, inputs.overrides, report, options.average)
    system = transcriber._system
    if system.first.transducer and (options.frames or options.posteriors):
        raise ValueError(
            "--frames and --posteriors need scores for each frame, but a transducer's depend on "
            "the tokens before"
        )
    if options.frames or options.posteriors:
        system.check_mean("--frames" if options.frames else "--posteriors")
    batches = system.batches(inputs.cuts(system), "decoding")
    search = transcriber._search

    folder = shared(lambda: output_folder(out, "decode"))
    with ExitStack() as stack:
        dump = None
        if options.posteriors:
            file = stack.enter_context(atomic_write(folder / "posteriors.npz"))
            dump = stack.enter_context(zipfile.ZipFile(file, "w"))
        transcription = Transcription(search, batches, options, not inputs.audio, dump)
    if not is_main():
        return
    if options.posteriors:
        write_lines(folder / "columns.txt", system.classes)
    if options.average:
        system.first.save(folder / CHECKPOINT)
        search.lead.save(folder)
    summary = transcription.summary()
    if not inputs.audio:
        summary["objective"] = transcription.token_figures["objective"]
    names = [str(each.resolve() if isinstance(each, Path) else each) for each in checkpoints]
    settings = {"checkpoints": names, "average": options.average, "rank": options.rank}
    transcription.write(folder, summary | settings)
    if inputs.audio:
        report("\n".join(transcription.lines("hypothesis")))
    report(f"{describe(summary)}\nWrote {folder}")
