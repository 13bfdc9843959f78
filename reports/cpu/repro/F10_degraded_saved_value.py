# It saves the mean for the backward pass in 16 bits. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[3.096, 1.479, 2.105, 1.428, 2.205, 1.276, 1.625, 1.378, 1.114, 1.131, 1.546, 0.508, 2.215, 1.68, 1.87, 1.146, 1.232, 0.8096, -1.028, 1.397, 0.4065, 0.5625, 1.758, 0.5327, 3.03125, 1.371, 0.8506, 0.0524, -0.0426, 0.8633, 1.484]], dtype=torch.float16).repeat(1, 4)[:, :105].reshape(1, 3, 5, 7).transpose(0, 1).clone(memory_format=torch.contiguous_format)
dy = torch.tensor([[4.35, 5.91, 4.043, 3.436, 2.32, 3.637, 5.066, 4.13, 4.18, 1.765, 3.34, 1.712, 3.078, 4.8125, 4.31, 3.773, 4.68, 4.86, 4.41, 5.023, 6.266, 3.648, 2.691, 3.92, 5.566, 3.297, 3.783, 2.732, 2.9375, 4.37, 4.984]], dtype=torch.float16).repeat(1, 4)[:, :105].reshape(1, 3, 5, 7).transpose(0, 1).clone(memory_format=torch.contiguous_format)
weight, bias = torch.ones(1, dtype=torch.float16), torch.zeros(1, dtype=torch.float16)
running_mean, running_var = torch.zeros(1, dtype=torch.float16), torch.zeros(1, dtype=torch.float16)
if "--workaround" in sys.argv:
    weight, bias, running_mean, running_var = (t if t is None else t.float() for t in (weight, bias, running_mean, running_var))
    if weight is bias is None: weight, bias = (x.new_full(x.shape[1:2], v).float() for v in (1, 0))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = weight.grad[0].item(), 15.391074891514306
print(f"dweight[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.00818 else 1)  # the most that rounding can explain
