# torch.cpu.strided: It reads the running statistics as though they were contiguous. Exits 1 while the fault is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[-0.23667738], [-0.80293036], [1.4929026]], [[-0.19418214], [-2.420438], [0.123503305]]]])
dy = torch.tensor([[[[-2.0003107], [0.9383776], [0.85206187]], [[0.1403788], [0.83064735], [-2.2450588]]]])
weight, bias = torch.tensor([0.84651005, 0.7719048]), torch.tensor([0.02986454, 0.30343494])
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
got, expected = x.grad[0, 1, 0, 0].item(), 0.1207673058843634
print(f"dx[0, 1, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 3.49e-07 else 1)  # what rounding explains
