"""PaddlePaddle's batch norm on the CPU, and its fused BN + add + ReLU on a GPU."""

from functools import partial
from importlib import metadata
from types import SimpleNamespace
from typing import Any

from bnaudit.cases.case import Conventions
from bnaudit.paths.cuda_device import UNTRIED
from bnaudit.paths.library_bridge import Library, Prepared, library_path

PADDLE = Library("paddle", {"paddle": "paddlepaddle"})


def import_paddle() -> Any:
    import warnings

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No ccache")
        import paddle

    paddle.disable_signal_handler()  # or it reports every SIGTERM as a crash of its own
    return paddle


def with_gradients(paddle: Any, outputs: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    if "dy" not in tensors:
        return outputs
    names = [name for name in ("x", "weight", "bias", "z") if name in tensors]
    gradients = paddle.grad(outputs["y"], [tensors[name] for name in names], tensors["dy"])
    return outputs | {f"d{name}": gradient for name, gradient in zip(names, gradients, strict=True)}


def paddle_tensors(paddle: Any, call: SimpleNamespace, gpu: bool) -> dict[str, Any]:
    tensors = {}
    for name in ("x", "weight", "bias", "running_mean", "running_var", "dy", "z"):
        if (array := getattr(call, name)) is not None:
            # Shared memory shows a kernel's writes to an input. But Paddle's sums depend on alignment, so it
            # must be aligned as Paddle's own is.
            shared = not gpu and array.ctypes.data % 64 == 0
            place = paddle.CUDAPlace(0) if gpu else paddle.CPUPlace()
            tensors[name] = paddle.Tensor(value=array, place=place, zero_copy=shared)
            tensors[name].stop_gradient = call.dy is None or name in ("running_mean", "running_var", "dy")
    return tensors


def prepare_paddle(call: SimpleNamespace, data_format: str) -> Prepared:
    paddle = import_paddle()
    if call.dtype != call.parameter_dtype:
        raise NotImplementedError("Paddle's CPU kernel wants its parameters in the data's dtype")
    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(call.threads)
    tensors = paddle_tensors(paddle, call, gpu=False)
    running = {name: tensors[name] for name in ("running_mean", "running_var")}

    def compute() -> dict[str, Any]:
        y = paddle.nn.functional.batch_norm(
            tensors["x"],
            running["running_mean"],
            running["running_var"],
            tensors.get("weight"),
            tensors.get("bias"),
            training=call.training,
            momentum=1.0 - call.momentum,
            epsilon=call.eps,
            data_format=data_format,
        )
        return with_gradients(paddle, {"y": y, **running}, tensors)

    return compute, f"paddle.nn.functional.batch_norm, {data_format}", call.threads


def prepare_paddle_fused(call: SimpleNamespace) -> Prepared:
    if (
        not call.training
        or call.weight is None
        or call.bias is None
        or call.x.ndim != 4
        or call.x.shape[-1] % 4
    ):
        raise NotImplementedError(
            "the fused operator needs training, a weight and a bias, rank 4 and C % 4 = 0"
        )
    paddle = import_paddle()
    paddle.set_device("gpu:0")
    tensors = paddle_tensors(paddle, call, gpu=True)

    def compute() -> dict[str, Any]:
        # Its only public wrapper is for the old static graphs.
        y, mean, var, save_mean, save_invstd, _ = paddle._C_ops.fused_bn_add_activation(
            tensors["x"],
            tensors["z"],
            tensors["weight"],
            tensors["bias"],
            tensors["running_mean"],
            tensors["running_var"],
            1.0 - call.momentum,
            call.eps,
            "relu",
        )
        outputs = {"y": y, "running_mean": mean, "running_var": var}
        outputs = with_gradients(
            paddle, outputs | {"save_mean": save_mean, "save_invstd": save_invstd}, tensors
        )
        paddle.device.synchronize()
        return outputs

    return compute, "paddle fused_bn_add_activation (cuDNN)", call.threads


def _why_no_fused(dtype: str) -> str | None:
    # Paddle brings its own CUDA, so what torch sees says nothing. The CPU build is told without loading it.
    if not any(True for _ in metadata.distributions(name="paddlepaddle-gpu")):
        reason = "needs an NVIDIA GPU and paddlepaddle-gpu, which Paddle's own site says how to install"
    elif not import_paddle().device.cuda.device_count():
        reason = "Paddle sees no NVIDIA GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    else:
        return None
    return f"{reason} (this path has {UNTRIED})"


def _gpu_versions() -> dict[str, str]:
    paddle = import_paddle()
    return PADDLE.versions() | {
        "gpu": paddle.device.cuda.get_device_name(0),
        "paddle_cudnn": paddle.version.cudnn(),
    }


_HELPERS = (import_paddle, paddle_tensors, with_gradients)

PATHS = (
    *(
        library_path(
            f"paddle.{data_format.lower()}",
            f"Paddle's CPU kernel on {data_format} tensors",
            PADDLE,
            partial(prepare_paddle, data_format=data_format),
            layout=layout,
            helpers=_HELPERS,
            dtypes=("fp32", "fp64"),  # it has no 16-bit CPU kernel
            conventions=Conventions(biased_running_var=True, momentum_weights_old=True, fp32_scalars=True),
            title=f"Paddle {data_format}",
        )
        for data_format, layout in (("NCHW", "contiguous"), ("NHWC", "channels_last"))
    ),
    library_path(
        "paddle.fused_add_relu",
        f"Paddle's fused BN + add + ReLU, which calls cuDNN ({UNTRIED})",
        PADDLE,
        partial(prepare_paddle_fused),
        layout="channels_last",
        helpers=_HELPERS,
        dtypes=("fp16",),
        params=("fp32",),
        device="cuda",
        fused=True,
        # cuDNN's running variance is unbiased.
        conventions=Conventions(momentum_weights_old=True, fp32_scalars=True),
        why_unavailable=_why_no_fused,
        libraries=_gpu_versions,
    ),
)
