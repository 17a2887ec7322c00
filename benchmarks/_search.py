"""`search`: decoding a pretrained model's scores with a large vocabulary."""

import importlib.util
import math
import statistics
from collections.abc import Iterator, Sequence
from functools import partial

import asrloss
from benchmarks import _text, _wav2vec2
from benchmarks._measure import timed
from benchmarks._options import Options, Skipped, WrongResult
from benchmarks._table import Table, verdict
from benchmarks._wav2vec2 import FRAME_SECONDS, MODEL, Utterance

SHARE = 0.02  # of the audio's duration
_TABLE = Table({"Search": 16, "WER": 18, "Time": 6, "CPU time": 0, "Target": 10})


def _error_rate(utterances: Sequence[Utterance], texts: Sequence[str]) -> str:
    from kaldialign import edit_distance

    pairs = [(u.reference.split(), text.split()) for u, text in zip(utterances, texts, strict=True)]
    errors = sum(edit_distance(*pair)["total"] for pair in pairs)
    words = sum(len(reference) for reference, _ in pairs)
    return f"{errors / words:.2%} ({errors} of {words})"


def _check_times(utterances: Sequence[Utterance], found: Sequence[asrloss.Hypothesis]) -> None:
    for utterance, hypothesis in zip(utterances, found, strict=True):
        edges = [FRAME_SECONDS * frame for span in hypothesis.word_spans for frame in span[1:3]]
        edges = [0, *edges, utterance.seconds]
        if edges != sorted(edges) or any(s.start == s.end for s in hypothesis.word_spans):
            raise WrongResult(f"the word times of {hypothesis.text!r} are out of order")


def report(options: Options) -> Iterator[str]:
    if importlib.util.find_spec("kaldialign") is None:
        raise Skipped("it needs kaldialign")
    entries = _text.pronunciations(options.text_folder)
    sentences = _text.sentences(options.text_folder)
    tokens, utterances = _wav2vec2.model_outputs(options.speech_folder, options.model_outputs)
    letters = _wav2vec2.letters(tokens)
    lexicon = asrloss.Lexicon.from_characters(letters, tokens=tokens, word_separator="|")
    criterion = asrloss.CTCLoss(lexicon=lexicon, batch_first=True)
    scores, lengths = _wav2vec2.batch(utterances)
    duration = sum(u.seconds for u in utterances)

    names = {i: token.replace("|", " ") for token, i in tokens.items()}
    greedy = ["".join(names[i] for i in ids) for ids in criterion.decode(scores, lengths)]
    free = [found.text for (found,) in asrloss.BeamDecoder(criterion)(scores, lengths)]
    for utterance, *texts in zip(utterances, greedy, free, strict=True):
        if any(text.split() != utterance.own_text.split() for text in texts):
            raise WrongResult(f"the best path reads {texts}, but the model {utterance.own_text!r}")

    words = {word for word, _ in entries if letters.issuperset(word)}.union(*sentences)
    lm = asrloss.NGram.estimate(sentences, 3, vocabulary=words)
    decoder, _, building = timed(lambda: asrloss.BeamDecoder(criterion, lm=lm))
    yield (
        f"`{MODEL}` on {len(utterances)} utterances, {duration:.0f} s in all. The trigram has\n"
        f"{len(words):,} words, and is made into a decoder in {building:.1f} CPU s.\n"
    )
    yield _TABLE.header()
    yield _TABLE.row("Greedy", _error_rate(utterances, greedy), "-", "-", "-")
    # With no beam only max_active limits the search, as it does with a weak model.
    for name, lm_weight, beam, nbest, calls in (
        ("Trigram", 1.0, decoder.beam, 1, options.repeats),
        ("`lm_weight=0.5`", 0.5, decoder.beam, 1, options.repeats),
        ("`nbest=10`", 1.0, decoder.beam, 10, options.repeats),
        ("`beam=math.inf`", 1.0, math.inf, 1, 1),
    ):
        decoder.lm_weight, decoder.beam = lm_weight, beam
        call = partial(decoder, scores, lengths, nbest=nbest)
        results, elapsed, cpu = zip(*(timed(call) for _ in range(calls)), strict=True)
        best = [hypotheses[0] for hypotheses in results[0]]
        _check_times(utterances, best)
        share, cpu_share = (statistics.median(each) / duration for each in (elapsed, cpu))
        yield _TABLE.row(
            name,
            _error_rate(utterances, [each.text for each in best]),
            f"{share:.2%}",
            f"{cpu_share:.2%}",
            f"{verdict(share < SHARE)}: {SHARE:.0%}" if beam < math.inf else "-",
        )
