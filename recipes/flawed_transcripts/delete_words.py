"""Copies a corpus in LibriSpeech's layout, with words deleted from one split's transcripts."""

import os
import random
from pathlib import Path

import click


def read_lines(path: Path, encoding: str) -> list[str]:
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except (LookupError, UnicodeError):
        raise click.ClickException(f"{path} is not {encoding}; name its --encoding") from None
    return [line for line in text.split("\n") if line.strip()]


def delete_words(line: str, fraction: float, seed: int) -> str:
    """The draws depend on the utterance's id, and so not on the order of the files."""
    key, *words = line.split()
    rng = random.Random(f"{seed} {key}")
    return " ".join([key, *(word for word in words if rng.random() >= fraction)])


@click.command(context_settings={"show_default": True})
@click.argument("corpus", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--split", default="train", help="The folder whose transcripts lose words.")
@click.option("--fraction", type=click.FloatRange(0, 1), default=0.3, help="Each word's chance.")
@click.option("--seed", default=0)
@click.option("--encoding", default="utf-8", help="Of the transcripts, and of their copies.")
def main(corpus: Path, out: Path, split: str, fraction: float, seed: int, encoding: str) -> None:
    """Make OUT, which links to the files of CORPUS but for the changed transcripts."""
    corpus = corpus.resolve()
    if out.exists():
        raise click.ClickException(f"{out} exists already")
    walk = os.walk(corpus, followlinks=True)
    paths = [Path(folder, name) for folder, _, names in walk for name in names]
    transcripts = {
        path: read_lines(path, encoding)
        for path in paths
        if path.name.endswith(".trans.txt") and corpus / split in path.parents
    }
    if not transcripts:
        raise click.ClickException(f"{corpus / split} has no *.trans.txt")
    before = after = 0
    for path in paths:
        copy = out / path.relative_to(corpus)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path not in transcripts:
            copy.symlink_to(path)
            continue
        kept = [delete_words(line, fraction, seed) for line in transcripts[path]]
        copy.write_text("".join(f"{line}\n" for line in kept), encoding)
        before += sum(len(line.split()) - 1 for line in transcripts[path])
        after += sum(len(line.split()) - 1 for line in kept)
    click.echo(f"Deleted {before - after} of the {before} words of {split}.")


if __name__ == "__main__":
    main()
