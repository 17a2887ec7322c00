"""A criterion inside a compiled step runs eagerly, and gives what it gives outside."""

import pytest
import torch

import asrloss


@pytest.mark.filterwarnings("error:Dynamo")  # It warns when it traces into the gateway.
@pytest.mark.parametrize(
    "criterion", [asrloss.ctc_loss, asrloss.ASGLoss(4), asrloss.LFMMILoss(num_tokens=3)]
)
def test_a_compiled_step(criterion):
    def step(logits):
        return 2 * criterion(logits.log_softmax(-1), [[1, 2], [3]], [9, 7])

    torch.compiler.reset()
    logits = torch.randn(9, 2, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    losses = step(logits), torch.compile(step, backend="aot_eager")(logits)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in losses))
