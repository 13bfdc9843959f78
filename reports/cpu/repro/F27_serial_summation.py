# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[4.258], [-3.959]], dtype=torch.float16).view(1, 2, 1, 1).repeat(8, 1, 49, 51)
weight, bias = torch.ones(2, dtype=torch.float16), torch.zeros(2, dtype=torch.float16)
running_mean, running_var = torch.zeros(2, dtype=torch.float16), torch.zeros(2, dtype=torch.float16)
x = x.clone(memory_format=torch.channels_last)
dy = z = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
got, expected = running_var[1].item(), 0.0
print(f"running_var[1]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 2.98e-08 else 1)  # the most that rounding can explain
