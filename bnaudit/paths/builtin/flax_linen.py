"""Flax's normalisation layers under jax.jit, on the CPU."""

import os
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

from bnaudit.cases.case import Conventions
from bnaudit.paths.base import Alternative
from bnaudit.paths.library_bridge import Library, Prepared, library_path

FLAX = Library("flax", {"flax": "flax", "jax": "jax", "jaxlib": "jaxlib"})


@lru_cache(64)
def jitted_flax(kind: str, **options: Any) -> Any:
    import jax
    from flax import linen

    layer = getattr(linen, kind)(**options)

    def step(x: Any, parameters: Any, statistics: Any, dy: Any) -> dict[str, Any]:
        def forward(x: Any, parameters: Any) -> Any:
            return layer.apply({"params": parameters, "batch_stats": statistics}, x, mutable=["batch_stats"])

        y, backward, state = jax.vjp(forward, x, parameters, has_aux=True)
        outputs = {"y": y}
        for name, statistic in state.get("batch_stats", {}).items():
            outputs[f"running_{name}"] = statistic.astype(layer.param_dtype)
        if dy is not None:
            outputs["dx"], gradients = backward(dy)
            outputs |= {{"scale": "dweight", "bias": "dbias"}[name]: g for name, g in gradients.items()}
        return outputs

    return jax.jit(step)


def prepare_flax(call: SimpleNamespace, fast_variance: bool) -> Prepared:
    threads = int(os.environ.setdefault("PJRT_NPROC", str(call.threads)))  # XLA reads it once, when it starts
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", call.dtype == "float64")
    last = tuple(range(-len(call.normalized_shape), 0))
    axes = {"reduction_axes": last, "feature_axes": last}
    kind, own = {
        "batch_norm": (
            "BatchNorm",
            {"use_running_average": not call.training, "momentum": 1 - call.momentum},
        ),
        "layer_norm": ("LayerNorm", axes),
        "rms_norm": ("RMSNorm", axes),
        "group_norm": ("GroupNorm", {"num_groups": call.groups}),
        "instance_norm": ("InstanceNorm", {}),
    }[call.op]
    step = jitted_flax(
        kind,
        epsilon=call.eps,
        dtype=call.dtype,
        param_dtype=call.parameter_dtype,
        use_scale=call.weight is not None,
        use_fast_variance=fast_variance,
        **own | ({} if call.op == "rms_norm" else {"use_bias": call.bias is not None}),
    )
    parameters = {name: v for name, v in (("scale", call.weight), ("bias", call.bias)) if v is not None}
    # Flax keeps its statistics wide, whatever param_dtype is.
    wide = "float64" if call.dtype == "float64" else "float32"
    statistics = {"mean": call.running_mean.astype(wide), "var": call.running_var.astype(wide)}
    arguments = jax.device_put((call.x, parameters, statistics if kind == "BatchNorm" else {}, call.dy))
    implementation = f"flax.linen.{kind}(use_fast_variance={fast_variance}) under jax.jit"
    return lambda: jax.block_until_ready(step(*arguments)), implementation, threads


PATHS = tuple(
    library_path(
        name,
        summary,
        FLAX,
        partial(prepare_flax, fast_variance=fast_variance),
        layout="channels_last",
        helpers=(jitted_flax,),
        conventions=Conventions(biased_running_var=True, momentum_weights_old=True),
        title="Flax default" if fast_variance else "Flax two-pass",
        alternative=Alternative("flax.two_pass", "Pass use_fast_variance=False") if fast_variance else None,
        compiles=True,
        in_other_ops={},
    )
    for name, fast_variance, summary in (
        ("flax.fast_variance", True, "Flax's layer with its defaults"),
        ("flax.two_pass", False, "Flax's layer with use_fast_variance=False"),
    )
)
