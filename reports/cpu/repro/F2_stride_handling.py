# It reads the running statistics as though they were contiguous. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[0.84041846, 0.80933005, 1.1349478, -1.573134]], [[-1.495633, -0.14299093, -1.8329402, 0.8872062]]]])
dy = torch.tensor([[[[-0.24863794, -0.97873724, -0.039458096, -0.609027]], [[-0.37736714, 1.0244641, -1.0455016, -1.998035]]]])
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.tensor([0.047191706, -0.08299683]), torch.tensor([1.18422, 1.0862007])
x = x.clone(memory_format=torch.channels_last)
running_mean = running_mean.new_full((4,), 77)[..., ::2].copy_(running_mean)
running_var = running_var.new_full((4,), 77)[..., ::2].copy_(running_var)
dy = dy.clone(memory_format=torch.channels_last)
if "--workaround" in sys.argv:
    running_mean, running_var = (t if t is None else t.contiguous() for t in (running_mean, running_var))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, False, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[0, 0, 0, 0].item(), -0.22848062879911638
print(f"dx[0, 0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 6.61e-07 else 1)  # the most that rounding can explain
