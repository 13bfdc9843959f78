# The variance overflows or underflows. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[-0.007397, -0.02509]], [[-1.5e-06, -1.85e-05]]]], dtype=torch.float16)
weight = bias = running_mean = running_var = None
if "--workaround" in sys.argv:
    weight, bias, running_mean, running_var = (t if t is None else t.float() for t in (weight, bias, running_mean, running_var))
    if weight is bias is None: weight, bias = (x.new_full(x.shape[1:2], v).float() for v in (1, 0))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-12)
got, expected = y[0, 1, 0, 0].item(), 0.9931404832090891
print(f"y[0, 1, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.000252 else 1)  # the most that rounding can explain
