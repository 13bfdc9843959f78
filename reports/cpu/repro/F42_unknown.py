# An output is off, and the cause is not known. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[0.607, -31.8125, -193.0, 20.55, -268.75, -127.3, -76.625, -106.375, 184.75], [138.0, -68.5, -96.625, -151.0, -80.75, 49.97, 262.75, -156.0, -22.2]], [[57.8, -43.66, 61.22, -94.8, -7.984, 243.125, 129.125, 96.8, 214.0], [-186.0, 79.0625, 115.5, -2.215, -21.1, 44.3, 2.951, -192.875, -32.7]], [[23.1, 106.3, 97.0, 18.5, 156.25, -150.625, 147.5, -261.0, -48.2], [132.125, -37.2, -97.0, 288.75, 135.125, 173.125, -33.66, 118.4375, -102.4375]], [[-58.75, -119.2, -8.26, 71.625, -127.125, 246.875, 196.5, 144.5, -43.1], [-24.08, -281.0, -183.625, 71.875, -33.34, 26.78, -99.25, -46.47, 62.7]], [[-13.9375, 174.25, 18.3125, 63.9375, -19.42, -169.0, -221.75, 24.0, -11.8125], [88.8, 104.75, 10.34, -135.25, 97.125, 194.5, 53.2, 63.75, 200.25]]], dtype=torch.float16)
dy = torch.tensor([[[-229.375, -72.625, -439.5, 423.0, -1369.0, -744.5, -524.5, -478.0, 835.5], [727.5, -358.75, -655.0, -215.75, -316.5, -219.125, 840.0, -658.0, -178.875]], [[483.5, 264.75, 260.0, 144.75, 178.625, 1288.0, 189.875, 125.2, 989.5], [-817.0, 869.5, 748.0, 171.75, 288.0, -120.2, 154.5, -574.0, -126.5625]], [[22.36, 711.0, -104.8, -147.875, 809.5, -531.5, 919.0, -1388.0, -391.0], [674.5, 106.3, -695.5, 1115.0, 812.0, 603.0, 48.125, 428.5, -468.5]], [[205.625, 53.25, -247.5, 75.5625, -245.125, 1019.0, 1268.0, 808.5, -63.7], [168.0, -1008.5, -756.5, -125.2, 63.22, -57.625, -209.875, -686.0, 60.8]], [[118.2, 814.0, -207.0, -32.66, 264.25, -717.5, -213.375, -309.5, 173.25], [320.5, 648.5, 225.75, -304.5, 467.25, 1178.0, 82.5, 22.55, 986.0]]], dtype=torch.float16)
weight, bias = torch.ones(2, dtype=torch.float16), torch.zeros(2, dtype=torch.float16)
running_mean = torch.tensor([7.617, -10.336], dtype=torch.float16)
running_var = torch.tensor([17008.0, 14576.0], dtype=torch.float16)
x = x.permute(0, 2, 1).clone(memory_format=torch.contiguous_format).permute(0, 2, 1)
dy = dy.permute(0, 2, 1).clone(memory_format=torch.contiguous_format).permute(0, 2, 1)
z = None
if "--workaround" in sys.argv:
    x, dy, z = (t if t is None else t.clone(memory_format=torch.contiguous_format) for t in (x, dy, z))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, False, 0.1, 0.001)
y.backward(dy)
got, expected = weight.grad[0].item(), 23519.47889075447
print(f"dweight[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 8.12 else 1)  # the most that rounding can explain
