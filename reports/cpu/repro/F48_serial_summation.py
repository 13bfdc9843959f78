# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, torch
def batch_norm(x, running_mean, running_var, weight, bias, *options, z):
    # torch.nn.functional.batch_norm, entered one call lower, where it also returns the saved statistics.
    y, *saved = torch._batch_norm_impl_index(x, weight, bias, running_mean, running_var, *options, True)[:3]
    return torch.relu(y + z), *saved

torch.set_num_threads(1)
x = torch.tensor([[0.4116, 0.0399, 1.905, 2.86, 1.915, 1.962, 2.424, 1.576, 3.016, 0.948, 1.8955, 0.448, 0.663, 3.137, 2.12, 0.923, 1.186], [-1.473, -1.769, -1.264, -1.819, 0.986, -2.006, -2.021, -2.223, -1.732, 0.001149, -2.191, 0.0609, -2.01, -0.749, -2.232, -3.297, -0.999]], dtype=torch.float16).repeat(1, 493448)[:, :8388613].reshape(2, 8388613, 1, 1).transpose(0, 1).clone(memory_format=torch.contiguous_format)
z = torch.tensor([[1.358, -1.676, 1.427, -0.3628, 1.377, 0.7085, -0.838, 1.457, -0.6416, -0.557, -1.8125, -0.593, -0.6865, 0.6567, 0.842, 0.1571, -0.798], [-0.229, -0.3123, -0.685, 0.32, 0.351, -0.839, -1.074, 0.6567, -1.073, 0.802, -0.501, 0.6284, -0.4397, -1.418, 0.5054, -1.375, -0.4507]], dtype=torch.float16).repeat(1, 493448)[:, :8388613].reshape(2, 8388613, 1, 1).transpose(0, 1).clone(memory_format=torch.contiguous_format)
weight = torch.tensor([1.057, 0.955], dtype=torch.float16)
bias = torch.tensor([-0.08765, -0.123], dtype=torch.float16)
running_mean, running_var = torch.zeros(2, dtype=torch.float16), torch.zeros(2, dtype=torch.float16)
dy = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_(), z.requires_grad_()
y, *saved = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05, z=z)
got, expected = saved[1][1].item(), 0.9859466200254228
print(f"save_invstd[1]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.000249 else 1)  # the most that rounding can explain
