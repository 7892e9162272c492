"""From a preset, a file, a run folder or a command line to a checked `TrainConfig`."""

import dataclasses
import os
import pkgutil
import runpy
from collections.abc import Mapping
from typing import Any

import yaml
from ml_collections import ConfigDict

from k3jax import configs
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.errors import require, users_code
from k3jax.files import as_path
from k3jax.settings import field_types, from_dict, parse_value, unknown_key
from k3jax.training.config import Default, TrainConfig, marked_as_defaults, stored_config

type ConfigLike = ConfigDict | Mapping[str, Any] | str | os.PathLike[str]

for _dumper in (yaml.Dumper, yaml.SafeDumper):  # So that a config is written as plain numbers.
    _dumper.add_representer(Default, _dumper.yaml_representers[float])


def preset_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(configs.__path__))


def get_config(preset: str | os.PathLike[str] | None = None, /) -> ConfigDict:
    """Returns the defaults, a preset by name, a Python file's `get_config()`, or a run folder's."""
    if preset is None:
        return _config_dict(dataclasses.asdict(TrainConfig())).lock()
    if preset in preset_names():
        return _as_a_base(pkgutil.resolve_name(f"k3jax.configs.{preset}:get_config")())
    path = as_path(preset)
    if (run := RunFolder(path)).exists() and (manifest := run.read_if_begun()):
        config = _config_dict(dataclasses.asdict(stored_config(manifest, run.manifest))).lock()
        # What a tuning run chose for itself is chosen anew in another workdir.
        marked = marked_as_defaults(config.optimizer.to_dict()) | {"balance_experts": None}
        config.optimizer.update({key: marked[key] for key in manifest.defaults})
        return _as_a_base(config)
    require(
        path.is_file(),
        f"The config {preset} is neither a file nor a preset ({', '.join(preset_names())}).",
    )
    with users_code(path):
        build = runpy.run_path(str(path)).get("get_config")
        config = build() if build else None
    require(
        isinstance(config, ConfigDict | Mapping),
        f"{preset} must be a Python file with a get_config() that returns the config.",
    )
    return _config_dict(dataclasses.asdict(freeze(config))).lock()


def _as_a_base(config: ConfigDict) -> ConfigDict:
    """What a preset or a run chose for pre-training is no choice for tuning."""
    if not (config.init_from or config.rl.tasks or config.rl.prompts):
        config.optimizer.update(marked_as_defaults(config.optimizer.to_dict()))
    return config


def _config_dict(values: dict[str, Any]) -> ConfigDict:
    """Types are checked by `freeze`, whose messages are clearer and which takes paths as text."""
    nested = {k: _config_dict(v) if isinstance(v, dict) else v for k, v in values.items()}
    return ConfigDict(nested, type_safe=False)


def override(config: ConfigDict, key: str, text: str) -> None:
    """Applies `--config.key=text`."""
    kinds = field_types(TrainConfig)
    if key not in kinds:
        raise unknown_key(key, list(kinds))
    config.update_from_flattened_dict({key: parse_value(key, text, kinds[key])})


def with_overrides(preset: str, overrides: list[tuple[str, str]]) -> ConfigDict:
    """The config that a command line describes."""
    config = get_config(preset)
    for key, text in overrides:
        override(config, key, text)
    return config


def freeze(config: ConfigLike) -> TrainConfig:
    """Checks a ConfigDict, a nested dict or what `get_config` takes."""
    config = get_config(config) if isinstance(config, str | os.PathLike) else config
    require(
        isinstance(config, ConfigDict | Mapping),
        f"config must be a preset's name, a dict or what get_config returns, not {config!r}.",
    )
    return from_dict(TrainConfig, config.to_dict() if isinstance(config, ConfigDict) else config)
