# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, torch
def batch_norm(*arguments, z):
    return torch.relu(torch.nn.functional.batch_norm(*arguments) + z)

torch.set_num_threads(1)
x = torch.tensor([[0.676, 1.439, 0.4006]], dtype=torch.float16).repeat(1, 5462)[:, :16384].reshape(1, 16384).transpose(0, 1).clone(memory_format=torch.contiguous_format)
z = torch.tensor([[-0.04333, 0.509, -0.1926]], dtype=torch.float16).repeat(1, 5462)[:, :16384].reshape(1, 16384).transpose(0, 1).clone(memory_format=torch.contiguous_format)
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
dy = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05, z=z)
got, expected = running_mean[0].item(), 0.08386131078004838
print(f"running_mean[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 1.64e-07 else 1)  # the most that rounding can explain
