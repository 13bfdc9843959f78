# It rounds the mean and 1/std to 16 bits. This script exits 1 while the defect is there.
import sys, numpy, torch
def batch_norm(*arguments, z):
    return torch.relu(torch.nn.functional.batch_norm(*arguments) + z)

torch.set_num_threads(1)
x = torch.tensor(numpy.load(__file__.removesuffix(".py") + ".npz")["x"], dtype=torch.float16)
z = torch.tensor([[0.6914], [0.357]], dtype=torch.float16).view(1, 2, 1).repeat(1, 1, 128)
weight, bias = torch.ones(2, dtype=torch.float16), torch.zeros(2, dtype=torch.float16)
running_mean = running_var = None
y = batch_norm(x, running_mean, running_var, weight, bias, True, 1.0, 1e-12, z=z)
got, expected = y[0, 1, 0].item(), 0.0
print(f"y[0, 1, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 1.37e-05 else 1)  # the most that rounding can explain
