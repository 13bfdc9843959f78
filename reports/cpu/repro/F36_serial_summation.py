# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[13949.373, 13948.807], [-12971.351, -12973.576]]).repeat(1, 2103)[:, :4205].reshape(2, 5, 29, 29).transpose(0, 1).clone(memory_format=torch.contiguous_format)
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
x = x.clone(memory_format=torch.channels_last)
dy = z = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
got, expected = y[0, 0, 0, 1].item(), -1.000175490388615
print(f"y[0, 0, 0, 1]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.332 else 1)  # the most that rounding can explain
