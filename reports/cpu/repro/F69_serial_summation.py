# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, torch
def batch_norm(*arguments, z):
    return torch.relu(torch.nn.functional.batch_norm(*arguments) + z)

torch.set_num_threads(1)
x = torch.tensor([[3788879.0, 3788877.5]]).repeat(1, 256)[:, :512].reshape(1, 512).transpose(0, 1).clone(memory_format=torch.contiguous_format)
x[0, 0] = 3789877.0
dy = torch.tensor([[0.24977128, 1.8114449]]).repeat(1, 256)[:, :512].reshape(1, 512).transpose(0, 1).clone(memory_format=torch.contiguous_format)
z = torch.tensor([[-0.8408116, -0.06050686]]).repeat(1, 256)[:, :512].reshape(1, 512).transpose(0, 1).clone(memory_format=torch.contiguous_format)
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_(), z.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05, z=z)
y.backward(dy)
got, expected = x.grad[0, 0].item(), 1.6315153414480694e-06
print(f"dx[0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.000529 else 1)  # the most that rounding can explain
