"""The word search of several models: each finds its own hypotheses, and they vote.

Models that were trained apart put a token on different frames, so the mean of their posteriors is
blurred. Their scores for a whole text do not depend on that.
"""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

from lhotse.cut import Cut

from asrloss import Hypothesis
from asrloss._distributed import Report, of_all_ranks
from asrloss.data._batches import Batch
from asrloss.decoding._ensemble import DEPTH, Ballot, choose_weights, vote
from asrloss.decoding._error_rate import Errors, count_errors
from asrloss.evaluation._search import Found, Search, reference_words, restore_search
from asrloss.evaluation._system import Source, System


class _Decoders:
    """Stands for the first member's decoder, but a setting changes in all."""

    def __init__(self, decoders: list[Any]) -> None:
        vars(self)["members"] = decoders

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("members", [None])[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        for decoder in self.members:
            setattr(decoder, name, value)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.members[0](*arguments, **options)


class Ensemble:
    """Takes the place of a `Search`. `members` are the searches of the models of `system`."""

    def __init__(self, system: System, members: Sequence[Search]) -> None:
        self.system, self.members = system, members
        self.decoder = _Decoders([member.decoder for member in members])
        self.shares = [1 / len(members)] * len(members)
        self.dev_wer: float | None = None

    @property
    def lead(self) -> Search:
        """The member with the greatest share; in a tie, the best on dev."""
        return self._by_share()[0][0]

    def _by_share(self) -> list[tuple[Search, float]]:
        pairs = [pair for pair in zip(self.members, self.shares, strict=True) if pair[1]]
        return sorted(pairs, key=lambda pair: (-pair[1], pair[0].dev_wer or 0))

    def find(self, batch: Batch, nbest: int = 1) -> Found:
        """The lead's scores. A hypothesis has the times of the foremost member that found it."""
        members, shares = zip(*self._by_share(), strict=True)
        found = [member.find(batch, max(nbest, DEPTH)) for member in members]
        chosen = []
        for lists in zip(*(each.lists for each in found), strict=True):
            paths = {each.text: each for each in reversed([*chain(*lists)])}
            best = vote([*map(_ballot, members, lists)], shares)[:nbest]
            chosen.append([dataclasses.replace(paths[text], score=score) for text, score in best])
        return found[0]._replace(lists=chosen)

    def tune(self, dev: Sequence[Cut]) -> None:
        """Use the shares with the fewest word errors on `dev`. Every rank must call it."""
        ours = []
        with ExitStack() as stack:
            for member in self.members:
                stack.enter_context(member.without_hotwords())
            for batch in self.system.batches(dev, "weighing the members"):
                found = [member.find(batch, DEPTH).lists for member in self.members]
                for text, *lists in zip(batch["supervisions"]["text"], *found, strict=True):
                    said = reference_words(text)
                    counts = {each.text: count_errors(said, each.words) for each in chain(*lists)}
                    counts[""] = count_errors(said, [])
                    ours.append(([*map(_ballot, self.members, lists)], counts))
        utterances = [*chain(*of_all_ranks(ours))]

        def errors(shares: list[float]) -> Errors:
            votes = ((vote(ballots, shares), counts) for ballots, counts in utterances)
            return sum((counts[best[0][0] if best else ""] for best, counts in votes), Errors())

        self.shares = choose_weights(len(self.members), lambda shares: errors(shares).total)
        self.dev_wer = errors(self.shares).percent


def _ballot(member: Search, found: Sequence[Hypothesis]) -> Ballot:
    return Ballot.of([(each.text, each.score) for each in found], member.decoder.beam)


def restore_ensemble(
    system: System, checkpoints: Sequence[Source], overrides: Sequence[str], report: Report
) -> Ensemble:
    """Each member searches as it would alone. With no dev set, their shares are equal."""
    members = [
        restore_search(System([member]), [checkpoint], overrides, report)
        for member, checkpoint in zip(system.members, checkpoints, strict=True)
    ]
    ensemble, config = Ensemble(system, members), system.config
    if config.corpus.exists() and config.data.dev:
        ensemble.tune(system.split(config.data.dev))
    return ensemble
