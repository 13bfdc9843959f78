# It rounds its result to 16 bits before z is added. This script exits 1 while the defect is there.
import sys, torch
def batch_norm(*arguments, z):
    return torch.relu(torch.nn.functional.batch_norm(*arguments) + z)

torch.set_num_threads(1)
x = torch.tensor([[[[-0.2367, -0.8027, 1.493, -0.2378, -0.512, 1.164, 0.934]]]], dtype=torch.float16)
z = torch.tensor([[[[1.263, -0.02864, 0.765, -1.839, 0.171, 0.189, 0.6675]]]], dtype=torch.float16)
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
dy = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float32) for t in (x, dy, z, weight, bias, running_mean, running_var))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05, z=z)
got, expected = y[0, 0, 0, 5].item(), 1.260375102261182
print(f"y[0, 0, 0, 5]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.000498 else 1)  # the most that rounding can explain
