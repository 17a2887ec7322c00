"""A small synthetic corpus in LibriSpeech's layout, for the demo.

The sound is source and filter: a buzz at the voice's pitch and a hiss, each shaped by resonances
that glide from one phone's targets to the next. It resembles speech only roughly.
"""

import io
from pathlib import Path

import numpy as np
import soundfile
import torch

RATE = 16000
HOP = 80
WINDOW = 256
# Voices, and utterances for each. No voice is in two splits.
SPLITS = {"train": (20, 16), "dev": (3, 10), "test": (6, 12)}
NOTICE = """This corpus is synthetic: `asrloss demo` generated it, and nobody speaks in it.
Error rates on it show that training works. They say nothing about real speech.
"""

# Three formants (Hz), the level of the buzz, the level and centre (Hz) of the hiss, and seconds.
PHONES = {
    "IY": (280, 2250, 2950, 1.0, 0.0, 3000, 0.13),
    "IH": (420, 1900, 2550, 1.0, 0.0, 3000, 0.10),
    "EH": (570, 1750, 2450, 1.0, 0.0, 3000, 0.11),
    "AA": (760, 1100, 2500, 1.0, 0.0, 3000, 0.15),
    "UW": (310, 850, 2250, 1.0, 0.0, 3000, 0.13),
    "ER": (480, 1350, 1650, 0.9, 0.0, 3000, 0.14),
    "M": (250, 1000, 2200, 0.25, 0.0, 3000, 0.09),
    "N": (250, 1650, 2700, 0.25, 0.0, 3000, 0.09),
    "L": (380, 1100, 2900, 0.55, 0.0, 3000, 0.09),
    "S": (300, 1600, 2600, 0.0, 0.35, 6200, 0.12),
    "SH": (300, 1900, 2500, 0.0, 0.45, 3000, 0.12),
    "Z": (260, 1600, 2600, 0.2, 0.25, 6000, 0.10),
    "P": (300, 900, 2200, 0.0, 0.4, 900, 0.10),
    "T": (300, 1700, 2700, 0.0, 0.5, 4500, 0.10),
    "K": (300, 1900, 2300, 0.0, 0.5, 2000, 0.11),
}
STOPS = ("P", "T", "K")
PAUSE = (500, 1500, 2500, 0.0, 0.0, 3000)
WORDS = {
    "CALM": ["K AA M", "K AA L M"],
    "CLOCK": ["K L AA K"],
    "EASY": ["IY Z IY"],
    "KEYS": ["K IY Z"],
    "LEARN": ["L ER N"],
    "LESSON": ["L EH S IH N", "L EH S N"],
    "LETTER": ["L EH T ER"],
    "MACHINE": ["M IH SH IY N"],
    "MOON": ["M UW N"],
    "NICHE": ["N IY SH", "N IH T SH"],
    "NURSE": ["N ER S"],
    "PALM": ["P AA M", "P AA L M"],
    "PEN": ["P EH N", "P IH N"],
    "SELL": ["S EH L"],
    "SHIP": ["SH IH P"],
    "SHOES": ["SH UW Z"],
    "SHOP": ["SH AA P"],
    "SLEEP": ["S L IY P"],
    "SOUP": ["S UW P"],
    "STEM": ["S T EH M"],
    "TERM": ["T ER M"],
    "TICKET": ["T IH K IH T", "T IH K EH T"],
    "TOOL": ["T UW L"],
    "ZOOM": ["Z UW M"],
}


class _Voice:
    def __init__(self, rng: np.random.Generator) -> None:
        size = rng.uniform()  # A shorter throat has both higher formants and a higher pitch.
        self.pitch = (95 + 120 * size) * rng.uniform(0.9, 1.1)
        self.formant_scale = 0.92 + 0.22 * size
        self.tempo = rng.uniform(0.85, 1.2)
        self.brightness = rng.uniform(0.5, 1.0)


def synthesise_corpus(folder: Path, splits: dict[str, tuple[int, int]] = SPLITS) -> None:
    """Write audio, transcripts and `lexicon.txt` into `folder`, from a fixed seed."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "README.txt").write_text(NOTICE, encoding="utf-8")
    entries = [f"{word} {phones}\n" for word, variants in WORDS.items() for phones in variants]
    (folder / "lexicon.txt").write_text("".join(entries), encoding="utf-8")
    voices = [(split, count) for split, (number, count) in splits.items() for _ in range(number)]
    for speaker, (split, count) in enumerate(voices, 1):
        _write_speaker(folder / split, speaker, count, rng)


def _write_speaker(split: Path, speaker: int, count: int, rng: np.random.Generator) -> None:
    voice = _Voice(rng)
    chapter = split / str(speaker) / "1"
    chapter.mkdir(parents=True)
    lines = []
    for number in range(count):
        key = f"{speaker}-1-{number:04}"
        words = list(rng.choice(list(WORDS), size=rng.integers(1, 7)))
        flac = io.BytesIO()  # libsndfile would not say why a write to a file failed.
        soundfile.write(flac, _render(_plan(words, voice, rng), voice, rng), RATE, format="FLAC")
        (chapter / f"{key}.flac").write_bytes(flac.getvalue())
        lines.append(f"{key} {' '.join(words)}\n")
    (chapter / f"{speaker}-1.trans.txt").write_text("".join(lines), encoding="utf-8")


def _plan(words: list[str], voice: _Voice, rng: np.random.Generator) -> np.ndarray:
    """The synthesiser's six controls, (6, frames)."""
    pieces = []

    def hold(target: np.ndarray | tuple[float, ...], seconds: float) -> None:
        pieces.append(np.tile(target, (round(seconds * RATE / HOP), 1)))

    hold(PAUSE, rng.uniform(0.1, 0.3))
    for word in words:
        for phone in rng.choice(WORDS[word]).split():
            *controls, seconds = PHONES[phone]
            target = np.array(controls) * rng.normal(1, [0.04, 0.04, 0.03, 0.15, 0.15, 0.04])
            seconds *= rng.uniform(0.75, 1.3) / voice.tempo
            if phone in STOPS:  # A closure, then the burst.
                hold(target * [1, 1, 1, 0, 0, 1], 0.6 * seconds)
                seconds *= 0.4
            hold(target, seconds)
        if rng.uniform() < 0.3:
            hold(PAUSE, rng.uniform(0.08, 0.25))
    hold(PAUSE, rng.uniform(0.1, 0.3))

    def glide(track: np.ndarray, frames: int) -> np.ndarray:
        kernel = np.hanning(frames + 2)[1:-1]
        return np.convolve(np.pad(track, frames // 2, "edge"), kernel / kernel.sum(), "valid")

    # Formants move slowly, so neighbours colour each other; levels switch fast.
    tracks = zip(np.concatenate(pieces).T, (13, 13, 13, 5, 3, 1), strict=True)
    return np.stack([glide(track, frames) for track, frames in tracks])


def _render(controls: np.ndarray, voice: _Voice, rng: np.random.Generator) -> np.ndarray:
    length = (controls.shape[1] - 1) * HOP
    time = np.arange(length) / RATE
    intonation = 1.1 - 0.2 * time / time[-1] + 0.05 * np.sin(6 * time + rng.uniform(0, 2 * np.pi))
    cycles = np.floor(np.cumsum(voice.pitch * intonation / RATE))
    pulses = np.diff(cycles, prepend=0) * np.sqrt(RATE / voice.pitch)

    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)[:, None] / voice.formant_scale

    def resonance(centre: np.ndarray, width: np.ndarray | float) -> np.ndarray:
        return 1 / (1 + ((hertz - centre) / width) ** 2)

    first, second, third, buzz, hiss, centre = controls
    upper = 0.7 * resonance(second, 100) + 0.4 * resonance(third, 130)
    sound = _filter(pulses, buzz * (resonance(first, 80) + voice.brightness * upper))
    sound += _filter(rng.normal(size=length), 0.5 * hiss * resonance(centre, 200 + 0.1 * centre))
    snr = rng.uniform(12, 30)
    sound += rng.normal(scale=sound.std() * 10 ** (-snr / 20), size=length)
    return sound * rng.uniform(0.2, 0.9) / np.abs(sound).max()


def _filter(source: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Apply gains (frequencies, frames) that change over time."""
    window = torch.hann_window(WINDOW, dtype=torch.float64)
    spectrum = torch.stft(torch.from_numpy(source), WINDOW, HOP, window=window, return_complex=True)
    return torch.istft(spectrum * torch.from_numpy(gains), WINDOW, HOP, window=window).numpy()
