# It rounds its result to 16 bits before z is added. This script exits 1 while the defect is there.
import sys, torch
def batch_norm(*arguments, z):
    return torch.relu(torch.nn.functional.batch_norm(*arguments) + z)

torch.set_num_threads(1)
x = torch.tensor([[[[-0.236, -0.805, 1.49, -0.237]]]], dtype=torch.bfloat16)
z = torch.tensor([[[[1.266, -0.0287, 0.766, -1.836]]]], dtype=torch.bfloat16)
weight, bias = torch.tensor([0.84651005]), torch.tensor([0.02986454])
running_mean, running_var = torch.zeros(1), torch.zeros(1)
dy = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float32) for t in (x, dy, z, weight, bias, running_mean, running_var))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05, z=z)
got, expected = y[0, 0, 0, 2].item(), 2.2077061415636923
print(f"y[0, 0, 0, 2]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.00782 else 1)  # the most that rounding can explain
