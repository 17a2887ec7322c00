"""The end of a run: the test set is decoded with weights chosen on dev."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from asrloss.data._batches import Batch
from asrloss.evaluation._output import describe, summarise, write_decoded, write_summary
from asrloss.evaluation._search import Search, word_lexicon, word_lm
from asrloss.evaluation._system import NOT_SEARCHABLE, System, is_searchable
from asrloss.evaluation._transcribe import Request, transcribe
from asrloss.training._evaluation import evaluate, token_summary
from asrloss.training._recogniser import Recogniser
from asrloss.training._run_folder import TEST


class FinalTest:
    """Make it before training, so that a bad lexicon or LM does not waste a run."""

    def __init__(self, recogniser: Recogniser, training_texts: Iterable[str]) -> None:
        self._recogniser, self._search = recogniser, None
        if is_searchable(recogniser):
            system = System([recogniser])
            lexicon = word_lexicon(system)
            lm = word_lm(system.config, lexicon, training_texts)
            self._search = Search(system, lexicon, lm)

    def __call__(
        self, dev: Iterable[Batch] | None, test: Iterable[Batch], run: Path | None
    ) -> dict[str, Any]:
        """Fields of `results.json`. Every rank calls it with its batches, and one with `run`."""
        search = self._search
        if search is None:
            tokens = evaluate(self._recogniser, test)
            return {"wer": None, "ter": tokens["ter"], "test": tokens, "decoding": None}
        if dev is not None:
            search.tune(dev)
        result = transcribe(search, test, Request())
        summary = summarise(search, result)
        if run is not None:
            search.save(run)
            (run / TEST).mkdir(exist_ok=True)
            write_decoded(run / TEST, result)
            write_summary(run / TEST, summary)
        rates = {name: summary[name] for name in ("wer", "ter")}
        return {**rates, "test": token_summary(result), "decoding": summary}


def final_lines(results: dict[str, Any]) -> str:
    if results["decoding"] is None:
        return f"Token error rate {results['ter']:.2f}%; {NOT_SEARCHABLE}"
    return "\n".join(describe(results["decoding"]))
