# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, torch
def batch_norm(*arguments, z):
    return torch.relu(torch.nn.functional.batch_norm(*arguments) + z)

torch.set_num_threads(1)
x = torch.tensor([[1.2, 1.95, 1.414, 2.58, 2.16, 2.22, 1.33, 0.613, 1.91, 0.95, 3.6, 0.87, 1.6875, 1.85, 0.9, 1.57, 2.83], [-0.535, -1.484, -0.348, -1.57, -0.44, -2.27, -1.12, -0.793, -0.582, -0.777, -1.42, -1.2, -0.37, -1.164, -3.1, -2.53, -2.8]], dtype=torch.bfloat16).repeat(1, 493448)[:, :8388613].reshape(2, 8388613, 1, 1).transpose(0, 1).clone(memory_format=torch.contiguous_format)
dy = torch.tensor([[-1.26, -0.523, 0.7, 0.79, -1.375, 0.283, -0.0259, 0.777, -0.221, 0.68, 0.836, -0.0096, 1.93, 0.0786, -0.0486, -0.352, -1.14], [-0.0244, 0.516, 1.336, 1.4375, 0.0625, 0.723, 0.64, 0.414, -0.363, -0.67, -0.8, 0.498, -0.582, -2.03, -0.574, -0.192, 1.07]], dtype=torch.bfloat16).repeat(1, 493448)[:, :8388613].reshape(2, 8388613, 1, 1).transpose(0, 1).clone(memory_format=torch.contiguous_format)
z = torch.tensor([[0.24, -0.153, 0.555, -0.598, -0.348, 0.0071, 1.36, -1.6875, -0.28, 1.13, -1.53, -0.98, -0.832, 1.21, -0.432, 0.574, -1.26], [-0.836, -0.62, -0.258, -1.08, 0.238, 0.44, 0.169, 0.199, -1.664, 0.3, -0.0508, -0.154, 0.766, 0.977, -0.73, -0.254, 1.17]], dtype=torch.bfloat16).repeat(1, 493448)[:, :8388613].reshape(2, 8388613, 1, 1).transpose(0, 1).clone(memory_format=torch.contiguous_format)
weight = torch.tensor([0.9375, 1.016], dtype=torch.bfloat16)
bias = torch.tensor([-0.222, -0.29], dtype=torch.bfloat16)
running_mean, running_var = torch.zeros(2, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.bfloat16)
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_(), z.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05, z=z)
y.backward(dy)
got, expected = bias.grad[0].item(), 794143.2265625
print(f"dbias[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 2.05e+03 else 1)  # the most that rounding can explain
