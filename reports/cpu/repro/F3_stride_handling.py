# The backward pass reads x or dy with the wrong strides. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[[-0.23667738, -0.80293036]], [[1.4929026, -0.23773476]]], [[[-0.19418214, -2.420438]], [[0.123503305, -0.48669225]]]]])
dy = torch.tensor([[[[[-2.0003107, 0.9383776]], [[0.85206187, -1.3678354]]], [[[0.1403788, 0.83064735]], [[-2.2450588, -0.27264875]]]]])
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
dy = dy.permute(2, 3, 4, 0, 1).clone(memory_format=torch.contiguous_format).permute(3, 4, 0, 1, 2)
if "--workaround" in sys.argv:
    x, dy = (t if t is None else t.contiguous() for t in (x, dy))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[0, 0, 0, 0, 0].item(), -1.7034216587118762
print(f"dx[0, 0, 0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 2.02e-05 else 1)  # the most that rounding can explain
