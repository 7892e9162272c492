"""Which chip a computation is being traced for."""

import jax


def target_platform() -> str:
    """Returns "cpu", "gpu" or "tpu": the mesh's platform, or with no mesh the default device's.

    The mesh comes first so that compiling for an absent chip picks that chip's kernels.
    """
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is None:
        device = jax.config.jax_default_device or jax.devices()[0]
    platform = device if isinstance(device, str) else device.platform
    return "gpu" if platform in ("cuda", "rocm") else platform
