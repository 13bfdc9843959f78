# torch.cpu.strided: It rounds the sum of dy to 16 bits. Exits 1 while the fault is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[-0.236, -0.805, 1.49], [-0.237, -0.51, 1.164]]]], dtype=torch.bfloat16)
dy = torch.tensor([[[[-2.0, 0.9375, 0.85], [-1.37, -0.543, -0.46875]]]], dtype=torch.bfloat16)
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
x = x.new_full((1, 2, 3, 4), 77)[:, 1:, 1:, 1:].copy_(x)
if "--workaround" in sys.argv:
    x, dy = (t if t is None else t.contiguous() for t in (x, dy))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = bias.grad[0].item(), -2.58984375
print(f"dbias[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 1.19e-05 else 1)  # what rounding explains
