# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, torch
def batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps):
    # The kernel behind torch.nn.functional.batch_norm. It also returns the saved statistics.
    return torch.native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)

torch.set_num_threads(1)
x = torch.tensor([[2.193], [0.0389]], dtype=torch.float16).view(1, 2, 1, 1).repeat(8, 1, 64, 65)
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
x = x.clone(memory_format=torch.channels_last)
dy = z = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y, *saved = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
got, expected = saved[1][0].item(), 316.2277660168379
print(f"save_invstd[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.000895 else 1)  # the most that rounding can explain
