# It rounds the sum of dy to 16 bits. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[-0.236, -0.805], [1.49, -0.237]], [[-0.194, -2.42], [0.1235, -0.486]]], [[[-0.51, 1.164], [0.934, 0.152]], [[-0.75, -0.707], [0.0757, 0.836]]]], dtype=torch.bfloat16)
dy = torch.tensor([[[[-2.0, -2.0], [-2.0, -2.0]], [[0.141, 0.141], [0.141, 0.141]]], [[[-0.543, -0.543], [-0.543, -0.543]], [[0.6875, 0.6875], [0.6875, 0.6875]]]], dtype=torch.bfloat16)
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
dy = dy[:, :, :1, :1].clone(memory_format=torch.contiguous_format).expand((2, 2, 2, 2))
z = None
if "--workaround" in sys.argv:
    x, dy, z = (t if t is None else t.clone(memory_format=torch.contiguous_format) for t in (x, dy, z))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = bias.grad[0].item(), -10.171875
print(f"dbias[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 1.99e-05 else 1)  # the most that rounding can explain
