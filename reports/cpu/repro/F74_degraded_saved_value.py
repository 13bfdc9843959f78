# It saves the mean and 1/std for the backward pass in 16 bits. This script exits 1 while the defect is there.
import sys, torch
def batch_norm(*arguments, z):
    return torch.relu(torch.nn.functional.batch_norm(*arguments) + z)

torch.set_num_threads(1)
x = torch.tensor([[[[-0.236, -0.805]]]], dtype=torch.bfloat16)
dy = torch.tensor([[[[-2.0, 0.9375]]]], dtype=torch.bfloat16)
z = torch.tensor([[[[1.266, -0.0287]]]], dtype=torch.bfloat16)
weight, bias = torch.ones(1, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.bfloat16)
running_mean, running_var = torch.zeros(1, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.bfloat16)
if "--workaround" in sys.argv:
    weight, bias, running_mean, running_var = (t if t is None else t.float() for t in (weight, bias, running_mean, running_var))
    if weight is None: weight, bias = (x.new_full(x.shape[1:2], v).float() for v in (1, 0))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_(), z.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05, z=z)
y.backward(dy)
got, expected = x.grad[0, 0, 0, 0].item(), -0.00043565253165889917
print(f"dx[0, 0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.000102 else 1)  # the most that rounding can explain
