# Long sums lose digits, since they use too few accumulators. This script exits 1 while the defect is there.
import sys, torch
def batch_norm(*arguments, z):
    return torch.relu(torch.nn.functional.batch_norm(*arguments) + z)

torch.set_num_threads(1)
x = torch.tensor([[0.17, 0.0]], dtype=torch.float16).repeat(1, 8321)[:, :16641].reshape(1, 9, 43, 43).transpose(0, 1).clone(memory_format=torch.contiguous_format)
z = torch.tensor([[0.0, 2.027]], dtype=torch.float16).repeat(1, 8321)[:, :16641].reshape(1, 9, 43, 43).transpose(0, 1).clone(memory_format=torch.contiguous_format)
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
dy = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05, z=z)
got, expected = running_var[0].item(), 0.0007229170227475582
print(f"running_var[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 4.17e-09 else 1)  # the most that rounding can explain
