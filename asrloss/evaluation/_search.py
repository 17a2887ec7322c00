"""The word search of a run: its LM, and the weights chosen for it on dev."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lhotse.cut import Cut

from asrloss import BeamDecoder, Hypothesis, NGram, Segments
from asrloss._distributed import Report, of_all_ranks
from asrloss._spellings import Spellings
from asrloss._text import normalize, split_fields
from asrloss.data._batches import Batch
from asrloss.data._splits import split_texts
from asrloss.decoding._error_rate import Errors, count_errors
from asrloss.evaluation._system import Source, System
from asrloss.evaluation._written import Respeller
from asrloss.lexicon._spellers import Dictionary
from asrloss.lm._arpa import BEGIN, END
from asrloss.training._config import DecodeConfig
from asrloss.training._run_folder import CHECKPOINT, SEARCH
from asrloss.training._stored import load_stored, plain_state, restore, save_stored

SEARCH_VERSION = 2  # Version 1 has two weights, and allowed only known words.

Weights = tuple[float, float, float]  # The LM's weight, the word penalty and the unknown words'.


def reference_words(text: str) -> list[str]:
    """Without the sentence marks that Sphinx's transcripts have, which no search gives as words."""
    return [word for word in split_fields(text) if word not in (BEGIN, END)]


class Found(NamedTuple):
    """A batch's scores, where its utterances lie in them, and the hypotheses for each."""

    scores: torch.Tensor
    segments: Segments
    lists: list[list[Hypothesis]]


class Search:
    """A beam decoder for `system`. `lm` is the word n-gram, if there is one."""

    def __init__(self, system: System, lm: NGram | None) -> None:
        self.system, self.lm = system, lm
        self.settings = settings = system.config.decode
        make: Any = functools.partial(BeamDecoder, system.criterion)
        most = settings.max_active
        if transducer := system.first.transducer:
            make, most = transducer.decoder, settings.transducer_max_active
        options = {
            "beam": settings.beam,
            "max_active": most,
            "blank_penalty": settings.blank_penalty,
        }
        self.decoder = make(system.word_lexicon, lm, hotwords=_hotwords(system), **options)
        spells_unknown = lm is not None and not isinstance(system.word_lexicon._speller, Dictionary)
        unknown = [*map(float, settings.unknown_penalty)] if spells_unknown else [math.inf]
        lm_weights = [1.0] if lm is None else settings.lm_weights
        # The nearest to the decoder's defaults is first: it wins a tie, and serves with no dev set.
        usual = self.decoder.lm_weight if min(unknown) < math.inf else 1.0
        self.grid: list[Weights] = sorted(
            set(itertools.product(lm_weights, settings.word_penalties, unknown)),
            key=lambda each: (abs(each[0] - usual) + abs(each[1]), each),
        )
        self.use(self.grid[0])

    def use(self, weights: Weights, dev_wer: float | None = None) -> None:
        self.decoder.lm_weight, self.decoder.word_penalty, self.decoder.unknown_penalty = weights
        self.weights, self.dev_wer = weights, dev_wer

    @property
    def lead(self) -> "Search":
        """The search whose scores `find` gives. An ensemble has several to choose from."""
        return self

    def find(self, batch: Batch, nbest: int = 1) -> Found:
        scores, segments = self.system(batch)
        return Found(scores, segments, self.decoder(scores, segments, nbest=nbest))

    @contextmanager
    def without_hotwords(self) -> Iterator[None]:
        """For tuning, so that a run keeps its weights whichever are given later."""
        hotwords, self.decoder.hotwords = self.decoder.hotwords, None
        yield
        self.decoder.hotwords = hotwords

    def tune(self, dev: Sequence[Cut]) -> None:
        """Use the weights with the fewest word errors on `dev`. Every rank must call it."""
        errors = dict.fromkeys(self.grid, Errors())
        with self.without_hotwords():
            for batch in self.system.batches(dev, "choosing weights"):
                scores, segments = self.system(batch)
                said = [reference_words(text) for text in batch["supervisions"]["text"]]
                for weights in self.grid:
                    self.use(weights)
                    lists = self.decoder(scores, segments)
                    heard: list[list[str]] = [found[0].words if found else [] for found in lists]
                    errors[weights] = sum(map(count_errors, said, heard), errors[weights])
        ranks = of_all_ranks(errors)
        errors = {weights: sum((each[weights] for each in ranks), Errors()) for weights in errors}
        best = min(self.grid, key=lambda weights: errors[weights].total)
        self.use(best, errors[best].percent)

    def save(self, run: Path) -> None:
        """Keep what came from the corpus, so that the run can decode without it."""
        state = {
            "settings": self.settings.model_dump(mode="json"),
            "weights": self.weights,
            "dev_wer": self.dev_wer,
            "lm": None if self.lm is None or self.settings.lm else plain_state(self.lm),
        }
        save_stored(run / SEARCH, SEARCH_VERSION, state)


class SavedSearch(NamedTuple):
    """What `Search.save` kept."""

    settings: DecodeConfig
    weights: Weights
    dev_wer: float | None
    lm: NGram | None

    @classmethod
    def load(cls, path: Path) -> "SavedSearch":
        state = load_stored(path, "word search", SEARCH_VERSION, cls._fields)
        lm = state["lm"] and restore(NGram, state["lm"])
        weights: Any = (*state["weights"], math.inf)[:3]
        return cls(DecodeConfig(**state["settings"]), weights, state["dev_wer"], lm)

    def names_lm_of(self, settings: DecodeConfig) -> bool:
        keys = {"lexicon", "lm", "lm_order"}
        return self.settings.model_dump(include=keys) == settings.model_dump(include=keys)


def _hotwords(system: System) -> list[Any]:
    """Those of the config, in the lexicon's letter case and punctuation."""
    respell = Respeller(system.word_lexicon)
    try:
        return [
            respell(each).text if isinstance(each, str) else (respell(each[0]).text, each[1])
            for each in system.config.decode.hotwords
        ]
    except ValueError as error:
        raise ValueError(f"decode.hotwords: {error}") from None


def word_lm(system: System, texts: Iterable[str]) -> NGram | None:
    """The ARPA file, or else an n-gram of `texts` that allows all the lexicon's words."""
    settings, speller = system.config.decode, system.word_lexicon._speller
    if settings.lm is not None:
        return NGram.from_arpa(settings.lm, encoding=system.config.encoding)
    if settings.lm_order == 0:
        return None
    listed = speller.words if isinstance(speller, Dictionary) else {}
    spelling = Spellings(listed)

    @functools.cache  # One string for each different word, since all the text is in memory at once.
    def word_of(written: str) -> str:
        """Equivalent spellings share their counts, unless the lexicon tells them apart."""
        return word if (word := spelling(written)) in listed else normalize(written)

    sentences = [list(map(word_of, reference_words(text))) for text in texts]
    vocabulary = {*listed, *itertools.chain.from_iterable(sentences)}
    return NGram.estimate(sentences, settings.lm_order, vocabulary=vocabulary)


def restore_search(
    system: System, checkpoints: Sequence[Source], overrides: Sequence[str], report: Report
) -> Search:
    """The run's own LM and weights where they still apply; otherwise they come from the corpus."""
    config, settings = system.config, system.config.decode
    first, saved = checkpoints[0], None
    if isinstance(first, Path) and (first.parent / SEARCH).is_file():
        saved = SavedSearch.load(first.parent / SEARCH)
    overridden = {override.partition("=")[0] for override in overrides}
    has_corpus = config.corpus.exists()
    if saved and saved.lm and saved.names_lm_of(settings) and "data.train" not in overridden:
        lm: NGram | None = saved.lm
    elif has_corpus or settings.lm is not None or settings.lm_order == 0:
        lm = word_lm(system, split_texts(config, config.data.train))
    else:
        report(f"Decoding with no LM, since {config.corpus} is gone; corpus=DIR says where it is")
        lm = None
    search = Search(system, lm)

    if len(search.grid) == 1:
        return search
    if saved is not None and saved.dev_wer is not None:
        is_same = saved.settings == settings.model_copy(
            update={"hotwords": saved.settings.hotwords}
        )
        is_same = is_same and [Path(each).name for each in checkpoints] == [CHECKPOINT]
        if is_same and not overridden & {"data.train", "data.dev"}:
            search.use(saved.weights, saved.dev_wer)
            return search
        if saved.names_lm_of(settings) and saved.weights in search.grid:
            search.use(saved.weights)  # They stand if there is no dev set to choose on.
    if has_corpus and config.data.dev:
        search.tune(system.split(config.data.dev))
    return search
