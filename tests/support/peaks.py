"""Scores that spell a known path, and the times that are read from them."""

import torch


def peaks(columns, width, height=8.0):
    return height * torch.nn.functional.one_hot(torch.tensor(columns), width).double()


def times(spans):
    return [span[:3] for span in spans]
