"""The HTTP API over the engine."""

from k3jax.extras import import_extra

for _library in ("fastapi", "llguidance", "prometheus_client", "uvicorn"):
    import_extra(_library, "serve")
