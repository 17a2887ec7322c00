"""A tiny SentencePiece model."""

import io

import pytest


def train_pieces(**options):
    sentencepiece = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a rat ate the hat"] * 5),
        model_writer=model,
        model_type="bpe",
        vocab_size=24,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
