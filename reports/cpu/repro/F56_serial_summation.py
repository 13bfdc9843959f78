# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, numpy, torch
def batch_norm(*arguments, z):
    return torch.relu(torch.nn.functional.batch_norm(*arguments) + z)

torch.set_num_threads(1)
x = torch.tensor(numpy.load(__file__.removesuffix(".py") + ".npz")["x"])
z = torch.tensor(numpy.load(__file__.removesuffix(".py") + ".npz")["z"])
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
dy = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05, z=z)
got, expected = y[1937, 0].item(), 1.9218657123215752
print(f"y[1937, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.708 else 1)  # the most that rounding can explain
