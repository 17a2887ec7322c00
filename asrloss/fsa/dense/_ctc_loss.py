"""k2's CTC loss, which takes any graph of alignments."""

import numpy as np
import torch

from asrloss._arguments import Integers, choice, counts, scale
from asrloss._module import StoredModule
from asrloss.engine._eager import eager
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.dense._intersect import intersect_dense
from asrloss.fsa.dense._vector import DenseFsaVec

_REDUCTIONS = ("none", "mean", "sum")


def ctc_loss(
    decoding_graph: Fsa,
    dense_fsa_vec: DenseFsaVec,
    output_beam: float = 10,
    delay_penalty: float = 0.0,
    reduction: str = "sum",
    use_double_scores: bool = True,
    target_lengths: Integers | None = None,
) -> torch.Tensor:
    """Minus the log total of each graph against its segment: +inf where there is no path.

        loss = -log Σ over paths of exp(the path's arc scores + Σₜ log_probs[t, label of arc t])

    With the graphs of `ctc_graph`, this is CTC (Graves et al., "Connectionist Temporal
    Classification", 2006).

    Args:
        decoding_graph: one graph for all segments, or one for each. Label l reads class l.
        output_beam: unused, since nothing is pruned.
        delay_penalty: an arc that starts a token at frame t of T gains this times T // 2 - t.
            Such arcs are told by the graph's `_is_repeat_token_`, or else by its `aux_labels`.
        reduction: "none", "sum" or "mean" (over the batch, of each loss per target token).
        target_lengths: needed for "mean"; a length of 0 counts as 1.

    Returns:
        A scalar, or (num_segments,) for "none": float64 for float64 `log_probs`, else float32.

    >>> dense = fsa.DenseFsaVec(torch.full((1, 2, 2), 0.5).log(), torch.tensor([[0, 0, 2]]))
    >>> fsa.ctc_loss(fsa.ctc_graph([[1]]), dense)  # -log(3 / 4)
    tensor(0.2877)
    """
    choice("reduction", reduction, _REDUCTIONS)
    delay_penalty = scale("delay_penalty", delay_penalty)
    name = "delayed_frame" if delay_penalty else None
    lattice = intersect_dense(decoding_graph, dense_fsa_vec, output_beam, frame_idx_name=name)
    dtype = dense_fsa_vec._frames.dtype
    if delay_penalty:
        middles = np.repeat(dense_fsa_vec.duration.numpy() // 2, np.diff(lattice._arc_splits))
        early = torch.from_numpy(middles).to(lattice.device) - lattice.delayed_frame
        bonus = (early * _starts_token(lattice)).to(dtype) * delay_penalty
        lattice.scores = lattice.scores + bonus
    losses = -lattice.get_tot_scores(use_double_scores or dtype == torch.float64, True)
    if reduction == "mean":
        if target_lengths is None:
            raise ValueError('reduction="mean" needs target_lengths')
        lengths = counts("target_lengths", target_lengths)
        if len(lengths) != len(losses):
            raise ValueError(f"target_lengths has {len(lengths)} values for {len(losses)} segments")
        losses = losses / losses.new_tensor([max(1, n) * len(lengths) for n in lengths])
    return (losses if reduction == "none" else losses.sum()).to(dtype)


def _starts_token(lattice: Fsa) -> torch.Tensor:
    repeats = getattr(lattice, "_is_repeat_token_", None)
    if repeats is not None:
        return (lattice.labels > 0).to(repeats.device) & ~repeats.bool()
    aux_labels = getattr(lattice, "aux_labels", None)
    if not isinstance(aux_labels, torch.Tensor):
        raise ValueError(
            "delay_penalty needs a decoding_graph with a tensor of aux_labels, "
            "or with the attribute _is_repeat_token_"
        )
    return aux_labels > 0


class CtcLoss(StoredModule):
    """`ctc_loss` as a module, with the same arguments.

    >>> dense = fsa.DenseFsaVec(torch.full((1, 2, 2), 0.5).log(), torch.tensor([[0, 0, 2]]))
    >>> fsa.CtcLoss(output_beam=10)(fsa.ctc_graph([[1]]), dense)  # -log(3 / 4)
    tensor(0.2877)
    """

    def __init__(
        self, output_beam: float, reduction: str = "sum", use_double_scores: bool = True
    ) -> None:
        super().__init__()
        self.output_beam = output_beam
        self.reduction = choice("reduction", reduction, _REDUCTIONS)
        self.use_double_scores = use_double_scores

    @eager
    def forward(
        self,
        decoding_graph: Fsa,
        dense_fsa_vec: DenseFsaVec,
        delay_penalty: float = 0.0,
        target_lengths: Integers | None = None,
    ) -> torch.Tensor:
        """The loss of each graph against its segment: (num_segments,), or a scalar if reduced.

        >>> dense = fsa.DenseFsaVec(torch.full((1, 2, 2), 0.5).log(), torch.tensor([[0, 0, 2]]))
        >>> fsa.CtcLoss(10, reduction="none")(fsa.ctc_graph([[]]), dense)  # -log(1 / 4)
        tensor([1.3863])
        """
        settings = self.output_beam, delay_penalty, self.reduction, self.use_double_scores
        return ctc_loss(decoding_graph, dense_fsa_vec, *settings, target_lengths)
