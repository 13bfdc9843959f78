# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, torch
def batch_norm(*arguments, z):
    return torch.relu(torch.nn.functional.batch_norm(*arguments) + z)

torch.set_num_threads(1)
x = torch.tensor([[0.22, 0.53], [-1.53, 0.65], [-0.144, -0.98]], dtype=torch.bfloat16).repeat(1, 9362)[:, :18724].reshape(3, 18724).transpose(0, 1).clone(memory_format=torch.contiguous_format)
z = torch.tensor([[-0.984, 0.766], [-0.416, 0.125], [0.158, 0.273]], dtype=torch.bfloat16).repeat(1, 9362)[:, :18724].reshape(3, 18724).transpose(0, 1).clone(memory_format=torch.contiguous_format)
weight, bias = torch.ones(3), torch.zeros(3)
running_mean, running_var = torch.zeros(3), torch.zeros(3)
dy = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05, z=z)
got, expected = running_var[2].item(), 0.01751156394720931
print(f"running_var[2]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 1.24e-07 else 1)  # the most that rounding can explain
