# It rounds the mean and 1/std to 16 bits. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[13.375, 12.8, 15.125, 13.375]]]], dtype=torch.bfloat16)
weight = bias = running_mean = running_var = None
if "--workaround" in sys.argv:
    weight, bias, running_mean, running_var = (t if t is None else t.float() for t in (weight, bias, running_mean, running_var))
    if weight is bias is None: weight, bias = (x.new_full(x.shape[1:2], v).float() for v in (1, 0))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
got, expected = y[0, 0, 0, 0].item(), -0.3413028719841089
print(f"y[0, 0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.00105 else 1)  # the most that rounding can explain
