import pytest


@pytest.fixture(scope="session")
def products_that_can_race():
    """Has each `wgmma` load its operands first. The interpreter looks for races in loads alone."""
    import jax
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels.devices import target_platform

    wgmma = plgpu.wgmma

    def after_loads(total, a, b):
        if target_platform() == "cpu":
            a, _ = a if isinstance(a, jax.Array) else a[...], b[...]
        wgmma(total, a, b)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plgpu, "wgmma", after_loads)
        yield
