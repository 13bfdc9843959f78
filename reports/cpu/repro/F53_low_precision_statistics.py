# It rounds the mean and 1/std to 16 bits. This script exits 1 while the defect is there.
import sys, torch
def batch_norm(*arguments, z):
    return torch.relu(torch.nn.functional.batch_norm(*arguments) + z)

torch.set_num_threads(1)
x = torch.tensor([[[[13.375, 12.8, 15.125, 13.375]]]], dtype=torch.bfloat16)
z = torch.tensor([[[[1.266, -0.0287, 0.766, -1.836]]]], dtype=torch.bfloat16)
weight = bias = running_mean = running_var = None
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05, z=z)
got, expected = y[0, 0, 0, 0].item(), 0.9243221280158911
print(f"y[0, 0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.00202 else 1)  # the most that rounding can explain
