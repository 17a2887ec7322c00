"""`hlg`: from a dictionary and a text to a sorted CTC decoding graph, with `asrloss.fsa`."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import asrloss
import asrloss.fsa as k2
from benchmarks import _text
from benchmarks._accuracy import LOSS_TOLERANCE
from benchmarks._measure import timed
from benchmarks._options import Options, WrongResult
from benchmarks._process import in_fresh_process, peak_megabytes
from benchmarks._table import Table, verdict

SECONDS, MEGABYTES = 60, 4000
_UNKNOWN = "<UNK>"
_TABLE = Table({"Graph": 14, "States": 9, "Arcs": 9, "CPU s": 0})


def _best(fsa: k2.Fsa) -> float:
    acyclic = k2.connect(k2.remove_epsilon_self_loops(fsa))
    return k2.create_fsa_vec([acyclic]).get_tot_scores(True, False).item()


def _build(folder: Path, memory: bool) -> list[str]:
    lines = [_TABLE.header()]
    start, start_cpu = time.perf_counter(), time.process_time()

    def stage(name: str, build: Callable[[], k2.Fsa]) -> k2.Fsa:
        fsa, _, seconds = timed(build)
        lines.append(_TABLE.row(name, f"{fsa.shape[0]:,}", f"{fsa.num_arcs:,}", f"{seconds:.1f}"))
        return fsa

    entries, sentences = _text.pronunciations(folder), _text.sentences(folder)
    known = {word for word, _ in entries}
    sentences = [[word if word in known else _UNKNOWN for word in line] for line in sentences]
    entries.append((_UNKNOWN, ["SPN"]))
    phones = {p: i for i, p in enumerate(sorted({p for _, row in entries for p in row}), 1)}
    words = {word: i for i, word in enumerate(sorted(dict(entries)), 1)}
    spellings = [[phones[p] for p in row] for _, row in entries]
    outputs = [[words[word]] + [0] * (len(row) - 1) for word, row in entries]
    # With its word on an arc from the start, a pronunciation is entered only on a match.
    lexicon = stage(
        "L, the lexicon",
        lambda: k2.closure(k2.remove_epsilon(k2.union(k2.linear_fst(spellings, outputs)))),
    )
    grammar = stage(
        "G, the bigram",
        lambda: asrloss.NGram.estimate(sentences, 2).to_fsa("epsilon", symbols=words),
    )
    lg = stage("LG", lambda: k2.connect(k2.compose(lexicon, grammar)))
    hlg = stage("HLG", lambda: k2.arc_sort(k2.connect(k2.compose(k2.ctc_topo(len(phones)), lg))))
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu
    megabytes = peak_megabytes() if memory else None

    # The phones and words of one sentence must get the score that the bigram gives it.
    spelling = dict(entries)
    frames = [phones[p] for word in sentences[0] for p in spelling[word]]
    sentence = k2.linear_fsa([words[word] for word in sentences[0]])
    said = k2.connect(k2.compose(hlg, sentence))
    actual = _best(k2.intersect(said, k2.linear_fsa(frames)))
    expected = _best(k2.intersect(grammar, sentence))
    if not abs(actual - expected) <= LOSS_TOLERANCE * abs(expected):
        raise WrongResult(f"HLG scores a sentence {actual}, but G {expected}")

    summary = f"\nIn all, {cpu_seconds:.1f} CPU s ({seconds:.1f} s elapsed)"
    met, bar = cpu_seconds < SECONDS, f"{SECONDS} s"
    if megabytes is not None:
        summary += f" and {megabytes:.0f} MB for the whole process"
        met, bar = met and megabytes < MEGABYTES, f"{bar}, {MEGABYTES} MB"
    return [*lines, f"{summary}; {verdict(met)}: {bar}."]


def report(options: Options) -> list[str]:
    build = partial(_build, options.text_folder, options.memory)
    return in_fresh_process(build) if options.memory else build()
