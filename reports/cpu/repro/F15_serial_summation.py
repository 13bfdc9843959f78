# torch.cpu.strided: Long sums run through a fixed number of lanes. Exits 1 while the fault is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[0.0, 0.0, 1.493, 0.0, 0.0, 1.164, 0.934, 0.1521]], dtype=torch.float16).repeat(1, 2081)[:, :16641].reshape(1, 9, 43, 43).transpose(0, 1).clone(memory_format=torch.contiguous_format)
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
x = x.new_full((9, 1, 43, 86), 77)[..., ::2].copy_(x)
if "--workaround" in sys.argv:
    x = x.contiguous()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
got, expected = running_var[0].item(), 0.034108638652615986
print(f"running_var[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 2.02e-07 else 1)  # what rounding explains
