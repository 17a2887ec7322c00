"""From the splits that a config names to their cuts."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lhotse.cut import Cut

from asrloss.data._cache import Cuts, cached_cuts
from asrloss.data._config import CorpusConfig
from asrloss.data._features import Preparation
from asrloss.data.corpora._download import download_split
from asrloss.data.corpora._layout import read_split
from asrloss.data.corpora._split import Source, Split, Utterance


@dataclass(frozen=True)
class Data:
    """The cuts of a run, and a message for each utterance that `data.on_error=skip` left out."""

    train: Cuts
    dev: Cuts
    test: Cuts
    skipped: list[str]


def read_splits(config: CorpusConfig) -> dict[str, Split]:
    """Every split that the config names. No audio is opened yet."""
    data = config.data
    splits = _read(config, [*data.train, *data.dev, *data.test])
    for pooled in (data.train, data.dev, data.test):
        _check_disjoint({name: splits[name] for name in pooled})
    return splits


def prepare_data(config: CorpusConfig, splits: dict[str, Split]) -> Data:
    skipped = [problem for split in splits.values() for problem in split.problems]

    def join(names: Sequence[str], speeds: Sequence[float]) -> Cuts:
        cuts, problems = _prepare(config, [splits[name] for name in names], speeds)
        skipped.extend(problems)
        return cuts

    train = join(config.data.train, config.augment.speeds)
    dev, test = join(config.data.dev, [1.0]), join(config.data.test, [1.0])
    return Data(train, dev, test, list(dict.fromkeys(skipped)))


def texts_of(splits: Iterable[Split]) -> Iterator[str]:
    return (utterance.text for split in splits for utterance in split.utterances())


def split_texts(config: CorpusConfig, names: Sequence[str]) -> Iterator[str]:
    """The splits are read only once a transcript is asked for."""
    yield from texts_of(_read(config, names).values())


def split_cuts(config: CorpusConfig, names: Sequence[str]) -> Cuts:
    """The cuts of some splits, to evaluate on. A warning counts those that are skipped."""
    splits = _read(config, names)
    _check_disjoint(splits)
    cuts, problems = _prepare(config, splits.values(), [1.0])
    if skipped := [*(each for split in splits.values() for each in split.problems), *problems]:
        warnings.warn(f"Skipped {len(skipped)} utterances: {skipped[0]}", stacklevel=2)
    return cuts


def audio_cuts(config: CorpusConfig, paths: Sequence[Path]) -> list[Cut]:
    """A cut with an empty transcript for each file, named by its stem if that is unique."""
    stems = Counter(path.stem for path in paths)
    cuts = []
    for path in dict.fromkeys(paths):
        key = path.stem if stems[path.stem] == 1 else str(path)
        source = Source.of_file(key, path, Utterance(key, "", str(path)))
        [cut] = Preparation(config.features).cuts_of(source, config.cache, 0)
        if isinstance(cut, str):
            raise ValueError(cut)
        cuts.append(cut)
    return cuts


def _read(config: CorpusConfig, names: Sequence[str]) -> dict[str, Split]:
    splits = {}
    for name in dict.fromkeys(names):
        if config.data.download:
            download_split(config.corpus, name, config.data.download_url)
        splits[name] = read_split(config.corpus, name, config.data.allow_commands, config.encoding)
    _check([problem for split in splits.values() for problem in split.problems], config)
    return splits


def _check_disjoint(splits: dict[str, Split]) -> None:
    for first, second in itertools.combinations(splits.values(), 2):
        for utterance in second.utterances():
            if utterance.id in first:
                names = ", ".join(splits)
                raise ValueError(f"utterance {utterance.id} is in more than one of {names}")


def _prepare(
    config: CorpusConfig, splits: Iterable[Split], speeds: Sequence[float]
) -> tuple[Cuts, list[str]]:
    preparation = Preparation(config.features, speeds, config.data.store_features)
    manifests, skipped = [], []
    for split in splits:
        threads = max(1, config.data.workers)
        manifest, problems = cached_cuts(split, preparation, config.cache, threads)
        _check(problems, config)
        if len(manifest.rows) == 0:
            raise ValueError(f"split '{split.path.name}' has no usable audio; first, {problems[0]}")
        manifests.append(manifest)
        skipped += problems
    return Cuts(manifests), skipped


def _check(problems: Sequence[str], config: CorpusConfig) -> None:
    if problems and config.data.on_error == "stop":
        raise ValueError(
            f"{problems[0]}\n"
            f"Unusable utterances so far: {len(problems)}. data.on_error=skip leaves them out."
        )
