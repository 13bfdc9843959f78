# Long sums lose digits, since they use too few accumulators. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[-0.23667738]]).view(1, 1, 1, 1).repeat(1, 1, 32, 101)
dy = torch.tensor([[0.9]]).view(1, 1, 1, 1).repeat(1, 1, 32, 101)
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
z = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = bias.grad[0].item(), 2908.7999229431152
print(f"dbias[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.00567 else 1)  # the most that rounding can explain
