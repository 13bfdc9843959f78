# It misreads the running statistics when they are not contiguous. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[-0.23667738, -0.80293036]], [[-0.19418214, -2.420438]]]])
dy = torch.tensor([[[[-2.0003107, 0.9383776]], [[0.1403788, 0.83064735]]]])
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.tensor([-0.06417615, -0.026761852]), torch.tensor([1.0042162, 0.80505663])
x = x.clone(memory_format=torch.channels_last)
running_mean = running_mean.new_full((4,), 77)[..., ::2].copy_(running_mean)
running_var = running_var.new_full((4,), 77)[..., ::2].copy_(running_var)
dy = dy.clone(memory_format=torch.channels_last)
if "--workaround" in sys.argv:
    running_mean, running_var = (t if t is None else t.contiguous() for t in (running_mean, running_var))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, False, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[0, 0, 0, 0].item(), -1.996097159410445
print(f"dx[0, 0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 5.77e-06 else 1)  # the most that rounding can explain
