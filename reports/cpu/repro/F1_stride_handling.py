# It reads the weight and bias as though they were contiguous. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[-0.23667738, -0.80293036, 1.4929026, -0.23773476], [-0.5120024, 1.1641213, 0.9339571, 0.15213442]], [[-0.19418214, -2.420438, 0.123503305, -0.48669225], [-0.7485451, -0.70529103, 0.07586281, 0.835309]]]])
dy = torch.tensor([[[[-2.0003107, 0.9383776, 0.85206187, -1.3678354], [-0.54328305, -0.46808532, 1.1761475, 1.8540883]], [[0.1403788, 0.83064735, -2.2450588, -0.27264875], [0.6889186, -0.17344233, -0.12154485, -0.29445997]]]])
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
x = x.clone(memory_format=torch.channels_last)
weight = weight.new_full((4,), 77)[..., ::2].copy_(weight)
bias = bias.new_full((4,), 77)[..., ::2].copy_(bias)
dy = dy.clone(memory_format=torch.channels_last)
if "--workaround" in sys.argv:
    weight, bias = (t if t is None else t.contiguous() for t in (weight, bias))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[0, 1, 0, 2].item(), -1.9703685904033688
print(f"dx[0, 1, 0, 2]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 2.12e-05 else 1)  # the most that rounding can explain
