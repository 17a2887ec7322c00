"""The word search of a run: its lexicon, its LM, and the weights chosen for them on dev."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asrloss import BeamDecoder, Lexicon, NGram
from asrloss._spellings import Spellings
from asrloss._text import normalize, split_fields
from asrloss.data._batches import Batch
from asrloss.decoding._error_rate import Errors, count_errors
from asrloss.decoding._result import Result
from asrloss.evaluation._system import System
from asrloss.lexicon._spellers import Dictionary
from asrloss.lm._arpa import BEGIN, END
from asrloss.training._config import Config, DecodeConfig
from asrloss.training._run_folder import SEARCH
from asrloss.training._stored import load_stored, plain_state, restore, save_stored

SEARCH_VERSION = 1

Weights = tuple[float, float]  # The LM's weight and the word penalty.


def reference_words(text: str) -> list[str]:
    """Without the sentence marks that Sphinx's transcripts have, which no search gives as words."""
    return [word for word in split_fields(text) if word not in (BEGIN, END)]


class Search:
    """A beam decoder for `system`. `lm` is the word n-gram, if there is one."""

    def __init__(self, system: System, lexicon: Lexicon, lm: NGram | None) -> None:
        self.system, self.lm = system, lm
        self.settings = settings = system.config.decode
        self.decoder = BeamDecoder(
            system.criterion, lexicon, lm, beam=settings.beam, max_active=settings.max_active
        )
        lm_weights = [1.0] if lm is None else settings.lm_weights
        # The plainest first: it wins a tie, and serves where there is no dev set.
        self.grid: list[Weights] = sorted(
            set(itertools.product(lm_weights, settings.word_penalties)),
            key=lambda pair: (abs(pair[0] - 1) + abs(pair[1]), pair),
        )
        self.use(self.grid[0])

    def use(self, weights: Weights, dev_wer: float | None = None) -> None:
        self.decoder.lm_weight, self.decoder.word_penalty = weights
        self.dev_wer = dev_wer

    def tune(self, dev: Iterable[Batch]) -> None:
        """Use the weights with the fewest word errors in all ranks' batches."""
        sums = Result.join(map(self._try_all, dev)).gather().summaries
        best = min(self.grid, key=lambda weights: sums[str(weights)].total)
        self.use(best, sums[str(best)].percent)

    def _try_all(self, batch: Batch) -> Result:
        scores, segments = self.system(batch)
        references = [reference_words(text) for text in batch["supervisions"]["text"]]
        errors = {}
        for weights in self.grid:
            self.use(weights)
            heard: list[list[str]] = [
                found[0].words if found else [] for found in self.decoder(scores, segments)
            ]
            errors[str(weights)] = sum(map(count_errors, references, heard), Errors())
        return Result(summaries=errors)

    def summary(self) -> dict[str, Any]:
        return {
            "lm_order": 0 if self.lm is None else self.lm.order,
            "lm_weight": self.decoder.lm_weight,
            "word_penalty": self.decoder.word_penalty,
            "dev_wer": self.dev_wer,
        }

    def save(self, run: Path) -> None:
        """Keep what came from the corpus, so that the run can decode without it."""
        state = {
            "settings": self.settings.model_dump(mode="json"),
            "weights": (self.decoder.lm_weight, self.decoder.word_penalty),
            "dev_wer": self.dev_wer,
            "lm": None if self.lm is None or self.settings.lm else plain_state(self.lm),
        }
        save_stored(run / SEARCH, SEARCH_VERSION, state)


@dataclass(frozen=True)
class SavedSearch:
    """What `Search.save` kept."""

    settings: DecodeConfig
    weights: Weights
    dev_wer: float | None
    lm: NGram | None

    @classmethod
    def load(cls, run: Path) -> "SavedSearch | None":
        path = run / SEARCH
        if not path.is_file():
            return None
        state = load_stored(
            path, "word search", SEARCH_VERSION, ("settings", "weights", "dev_wer", "lm")
        )
        lm = state["lm"] and restore(NGram, state["lm"])
        return cls(DecodeConfig(**state["settings"]), state["weights"], state["dev_wer"], lm)

    def names_lm_of(self, settings: DecodeConfig) -> bool:
        keys = {"lexicon", "lm", "lm_order"}
        return self.settings.model_dump(include=keys) == settings.model_dump(include=keys)


def word_lexicon(system: System) -> Lexicon:
    """The run's lexicon, or `decode.lexicon` in the run's tokens."""
    ours, path = system.lexicon, system.config.decode.lexicon
    if path is None:
        return ours
    return Lexicon.from_file(
        path,
        tokens=ours.tokens,
        silence=ours.silence,
        silence_prob=ours.silence_prob,
        oov=ours.oov if ours.oov in ours.tokens else None,
        remove_stress=system.config.units.remove_stress,
        encoding=system.config.encoding,
    )


def word_lm(config: Config, lexicon: Lexicon, texts: Iterable[str]) -> NGram | None:
    """The ARPA file, or else an n-gram of `texts` that allows all the lexicon's words."""
    settings = config.decode
    if settings.lm is not None:
        return NGram.from_arpa(settings.lm, encoding=config.encoding)
    if settings.lm_order == 0:
        return None
    listed = lexicon._speller.words if isinstance(lexicon._speller, Dictionary) else {}
    spelling = Spellings(listed)

    @functools.cache  # One string for each different word, since all the text is in memory at once.
    def word_of(written: str) -> str:
        """Equivalent spellings share their counts, unless the lexicon tells them apart."""
        return word if (word := spelling(written)) in listed else normalize(written)

    sentences = [list(map(word_of, reference_words(text))) for text in texts]
    vocabulary = {*listed, *itertools.chain.from_iterable(sentences)}
    return NGram.estimate(sentences, settings.lm_order, vocabulary=vocabulary)
