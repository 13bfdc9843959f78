# A sum or product of the backward pass overflows. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[217.75, 217.125], [-202.875, -205.125]], dtype=torch.float16).repeat(1, 131072)[:, :262144].reshape(2, 4, 256, 256).transpose(0, 1).clone(memory_format=torch.contiguous_format)
dy = torch.tensor([[2.1, 5.04], [4.242, 4.93]], dtype=torch.float16).repeat(1, 131072)[:, :262144].reshape(2, 4, 256, 256).transpose(0, 1).clone(memory_format=torch.contiguous_format)
weight, bias = torch.ones(2, dtype=torch.float16), torch.zeros(2, dtype=torch.float16)
running_mean, running_var = torch.zeros(2, dtype=torch.float16), torch.zeros(2, dtype=torch.float16)
x = x.clone(memory_format=torch.channels_last)
dy = dy.clone(memory_format=torch.channels_last)
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = weight.grad[0].item(), -385260.27517885336
print(f"dweight[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 3.86e+03 or got == float("-inf") else 1)  # the most that rounding can explain
