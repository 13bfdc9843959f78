# The backward pass reads x or dy with the wrong strides. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[[-0.236, -0.805]], [[1.49, -0.237]]], [[[-0.194, -2.42]], [[0.1235, -0.486]]]]], dtype=torch.bfloat16)
dy = torch.tensor([[[[[-2.0, 0.9375]], [[0.85, -1.37]]], [[[0.141, 0.832]], [[-2.25, -0.273]]]]], dtype=torch.bfloat16)
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
dy = dy.permute(2, 3, 4, 0, 1).clone(memory_format=torch.contiguous_format).permute(3, 4, 0, 1, 2)
if "--workaround" in sys.argv:
    x, dy = (t if t is None else t.contiguous() for t in (x, dy))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[0, 0, 1, 0, 1].item(), -0.9694335183606922
print(f"dx[0, 0, 1, 0, 1]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.00197 else 1)  # the most that rounding can explain
