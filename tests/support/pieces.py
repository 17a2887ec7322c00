"""A tiny SentencePiece model."""

import io

import pytest


def train_pieces(text=("the cat sat on the mat", "a rat ate the hat"), **options):
    sentencepiece = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*text] * 5),
        model_writer=model,
        num_threads=1,
        minloglevel=2,
        **{"model_type": "bpe", "vocab_size": 24} | options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
