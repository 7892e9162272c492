"""Begins a run: settles its model, its tokenizer and its settings, and gets its data ready."""

import dataclasses
import itertools
import logging
from typing import Any

from k3jax import hub
from k3jax.checkpoints.loading import Checkpoint
from k3jax.checkpoints.manifest import Manifest, Sources, StoredConfig
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.store import TokenStore, open_store, read_manifest
from k3jax.errors import require
from k3jax.model.config import (
    EXECUTION_KEYS,
    INDEXER_KEYS,
    LEARNING_KEYS,
    TUNING_KEYS,
    VISION_KEYS,
    ModelConfig,
)
from k3jax.model.origin import Origin
from k3jax.settings import flatten
from k3jax.text.tokenizer import (
    FAST_FILE,
    Tokenizer,
    find_tokenizer,
    load_tokenizer,
    with_medium_effort,
)
from k3jax.training.config import (
    OPTIMIZER_KEYS,
    Default,
    TrainConfig,
    for_a_new_run,
    left_alone,
    listed,
    split_teacher,
)
from k3jax.training.rows import check_images
from k3jax.training.splits import (
    learns_to_think,
    new_tokenizer,
    open_split,
    prepare_split,
    splits_of,
    training_stores,
)

log = logging.getLogger(__name__)


def begin_run(config: TrainConfig, run: RunFolder, loss_name: str | None) -> Manifest:
    """Fills the folder of a run that has no checkpoint yet, and returns its manifest."""
    source = _source(config)
    origin = source.origin() if source else Origin()
    own_tokenizer = _own_tokenizer(config)
    tokenizer = own_tokenizer or new_tokenizer(config.data)
    initial = initial_model_config(config, source)
    tokenizer = with_medium_effort(tokenizer) if "S" in initial.layers else tokenizer
    require(
        set(config.rl.efforts) <= {"none", *tokenizer.efforts},
        f"rl.efforts must be some of none, {', '.join(tokenizer.efforts)} for this model, not "
        f"{config.rl.efforts}.",
    )
    if source and source.config.vision_layers and not source.stored_config.vision_layers:
        initial = initial.without_tower()
    model = _fit_to_tokenizer(initial, tokenizer, config.init_from)
    sources = Sources(
        init_from=source.identity() if source else None,
        teachers=tuple(Checkpoint(split_teacher(x)[1]).identity() for x in config.rl.teachers),
    )

    splits = splits_of(config)
    folders = {x.name: x.name for x in splits}
    digests = {x.name: prepare_split(x, config.data, run, x.name, tokenizer) for x in splits}
    stores = {x.name: open_split(x.pattern, run, x.name) for x in splits}
    model = _for_images(model, stores)
    for line in unused_keys(config, initial, tokenizer_is_given=own_tokenizer is not None):
        log.warning(line)
    settled = _with_defaults(config, model, source, digests.get("train"))

    thinking = config.data.thinking
    chats = [store for store in training_stores(stores) if store.ends is not None]
    if chats or not stores:  # Conversations and RL teach it to end its turn.
        model = stopping_at(model, tokenizer.stop_ids)
        thinking = any(learns_to_think(x, config.data) for x in chats) if chats else thinking
    elif source:  # Plain text teaches neither mode.
        thinking = thinking and source.thinks()
    run.write_origin(origin, tokenizer)
    return Manifest(
        config=StoredConfig.model_validate(dataclasses.asdict(settled)),
        model=model,
        data=digests,
        stores=folders,
        stages=(),
        sources=sources,
        defaults=tuple(left_alone(config)),
        thinking=thinking,
        loss_fn=loss_name,
    )


def _source(config: TrainConfig) -> Checkpoint | None:
    return Checkpoint(config.init_from, config.init_step) if config.init_from else None


def initial_model_config(config: TrainConfig, source: Checkpoint | None = None) -> ModelConfig:
    """The model that a new run would train, before the tokenizer is known.

    `source` is `config.init_from`, if the caller has opened it already.
    """
    asked = config.model
    require(
        asked.lora_rank or not asked.packed_experts,
        "Packed experts cannot be trained; set model.lora_rank, or for experts that learn and are "
        "exported in MXFP4, model.quantize_experts instead of model.packed_experts.",
    )
    require(
        asked.lora_rank or asked.lora_targets == ModelConfig.lora_targets,
        "model.lora_targets does nothing without model.lora_rank; set that too.",
    )
    source = source or _source(config)
    require(
        config.rl.speculate != "mtp"
        or not config.is_rl
        or (source.config if source else asked).mtp,
        "rl.speculate=mtp needs a model trained with model.mtp=true; ngram works with any.",
    )
    if not source:
        return _with_learning(asked, is_tuning=False)
    tuning = {key: getattr(asked, key) for key in TUNING_KEYS}
    if asked.lora_rank:
        stored = source.config.uses_mxfp4 or source.is_packed(by_config=True)
        tuning["packed_experts"] = asked.uses_mxfp4 or stored
    model = dataclasses.replace(executed_as(source.config, config), **tuning)
    return _with_learning(_with_new_parts(model, config), is_tuning=True)


def _with_new_parts(model: ModelConfig, config: TrainConfig) -> ModelConfig:
    """A trained model can be given indexers, a vision tower and multi-token prediction."""
    asked = config.model
    keys: tuple[str, ...] = ()
    if asked.mtp and not model.mtp:
        require(
            config.optimizer.mtp_weight
            and not (asked.lora_rank or config.is_rl or asked.indexer == "warm_up")
            and not config.data.preferences,
            "The model in init_from has no multi-token prediction layer, and this run would not "
            "train a new one; unset model.mtp, or add the layer by plain fine-tuning first.",
        )
        keys += ("mtp",)
    if asked.vision_layers and not model.vision_layers:
        require(
            not asked.lora_rank and asked.tower in (None, "trained") and asked.indexer != "warm_up",
            "The model in init_from has no vision tower, so model.vision_layers makes a new one, "
            "which this run would not train; unset that, or add the tower by plain fine-tuning.",
        )
        model = dataclasses.replace(model, tower="trained")
        keys += VISION_KEYS
    if asked.indexer == "warm_up":
        keys += ("index_topk",) if "S" in model.layers else INDEXER_KEYS
        if "S" in asked.layers:
            pairs = itertools.zip_longest(model.layers, asked.layers)
            require(
                all(old == new or (old, new) == ("M", "S") for old, new in pairs),
                f"model.layers is {asked.layers}, but the model in init_from has {model.layers}; a "
                "warm-up can only turn an M into an S.",
            )
            keys += ("layers",)
        elif "S" not in model.layers:
            model = dataclasses.replace(model, layers=model.layers.replace("M", "S"))
    return dataclasses.replace(model, **{key: getattr(asked, key) for key in keys})


def _with_learning(model: ModelConfig, is_tuning: bool) -> ModelConfig:
    """Pre-training trains the indexer, and tuning leaves it as it is."""
    require(
        "S" in model.layers or not model.indexer,
        f"model.indexer is {model.indexer}, but the layers {model.layers} have no S. To make a "
        "trained model's MLA layers sparse, set init_from and model.indexer=warm_up.",
    )
    require(
        model.vision_layers or not model.tower,
        f"model.tower is {model.tower}, but the model has no vision tower; unset it.",
    )
    require(
        is_tuning or model.indexer != "warm_up",
        "model.indexer=warm_up trains nothing else, so it needs a trained model; set init_from.",
    )
    for key in LEARNING_KEYS:
        require(
            getattr(model, key) in (None, "frozen") or not model.lora_rank,
            f"LoRA trains only its adapters, so model.{key} cannot be {getattr(model, key)}.",
        )
    if "S" not in model.layers or model.indexer:
        return model
    return dataclasses.replace(model, indexer="frozen" if is_tuning else "trained")


def _for_images(model: ModelConfig, stores: dict[str, TokenStore]) -> ModelConfig:
    """Only images train the tower. With none, weight decay would wear it away."""
    if not model.vision_layers:
        check_images(stores, model)
        return model
    has_images = any(store.images for store in training_stores(stores))
    require(
        has_images or model.tower in (None, "frozen"),
        "The vision tower is to be trained, but the training data has no image; unset model.tower, "
        "and with init_from, model.vision_layers.",
    )
    learns = has_images and not model.lora_rank and model.indexer != "warm_up"
    model = dataclasses.replace(model, tower=model.tower or ("trained" if learns else "frozen"))
    log.info("The vision tower: model.tower=%s.", model.tower)
    return model


def executed_as(model: ModelConfig, config: TrainConfig) -> ModelConfig:
    return dataclasses.replace(model, **{key: getattr(config.model, key) for key in EXECUTION_KEYS})


def _own_tokenizer(config: TrainConfig) -> Tokenizer | None:
    """The one that comes with `init_from`, or else with a token store."""
    source, data = config.init_from, config.data
    if source and find_tokenizer(source):
        return load_tokenizer(source)
    if store := next(filter(read_manifest, listed(data.train)), None):
        return open_store(store).tokenizer
    if source and data.tokenizer in ("bytes", "bpe"):  # Which would give its ids other meanings.
        require(
            not (hub.small_files(source) / FAST_FILE).is_file(),
            f"{source} has only a {FAST_FILE}, without K3's control tokens; set data.tokenizer to "
            "the tiktoken file that it was made from.",
        )
    return None


def _fit_to_tokenizer(model: ModelConfig, tokenizer: Tokenizer, source: str | None) -> ModelConfig:
    size = model.vocab_size or tokenizer.vocab_size
    mend = f"set data.tokenizer to that of {source}" if source else "leave model.vocab_size unset"
    require(
        size >= tokenizer.vocab_size,
        f"The tokenizer has {tokenizer.vocab_size} ids, but the model's vocab_size is {size}; "
        f"{mend}.",
    )
    pad_id = tokenizer.pad_id if model.pad_id is None else model.pad_id
    model = dataclasses.replace(model, vocab_size=size, pad_id=pad_id)
    if model.vision_layers and model.image_id is None:
        model = dataclasses.replace(model, image_id=tokenizer.image_id)
    return stopping_at(model, (tokenizer.eos_id,))


def stopping_at(model: ModelConfig, ids: tuple[int, ...]) -> ModelConfig:
    return dataclasses.replace(model, stop_ids=tuple(dict.fromkeys([*model.stop_ids, *ids])))


def _with_defaults(
    config: TrainConfig, model: ModelConfig, source: Checkpoint | None, digest: str | None
) -> TrainConfig:
    """Settles what the user left alone, and logs what tuning uses. `digest` is of the data."""
    if source:
        if source.config.quantize_experts and not model.uses_mxfp4:
            log.warning(
                "%s was trained with model.quantize_experts, and this run is not.", config.init_from
            )
        # On the source's own data, hold out what it never saw.
        holdout_from = config.data.holdout_from or source.holdout_for(digest)
        data = dataclasses.replace(config.data, holdout_from=holdout_from)
        config = dataclasses.replace(config, data=data)
    settled = for_a_new_run(config, model)
    if config.is_tuning:
        values = (
            f"{key}={getattr(settled.optimizer, key)}" + " (default)" * (key in left_alone(config))
            for key in OPTIMIZER_KEYS
        )
        log.info("Tuning with %s", ", ".join(values))
    return settled


def unused_keys(config: TrainConfig, model: ModelConfig, tokenizer_is_given: bool) -> list[str]:
    """Names the settings that a run of this kind will not read, in a sentence for each reason.

    `tokenizer_is_given` says that `init_from` or a token store brings its own.
    """
    given, defaults = (flatten(dataclasses.asdict(each)) for each in (config, TrainConfig()))
    changed = [
        key
        for key, value in given.items()
        if value != defaults[key] and not isinstance(value, Default)
    ]

    def among(*prefixes: str) -> list[str]:
        return [key for key in changed if key.startswith(prefixes)]

    is_rl, rl, data = config.is_rl, config.rl, config.data
    # RL's warm-up made its tokenizer from these same keys.
    is_warmed_up = is_rl and (config.init_from or "").endswith("/warm_up")
    decay = config.optimizer.weight_decay
    own = {f"model.{key}" for key in (*EXECUTION_KEYS, *TUNING_KEYS)}
    used: dict[str, Any] = flatten({"model": dataclasses.asdict(model)})
    if model.indexer == "warm_up" and config.model.layers == model.layers.replace("S", "M"):
        own.add("model.layers")
    reasons = {
        "there are no rl.tasks or rl.prompts": not is_rl and among("rl."),
        "there are no rl.prompts": rl.tasks
        and among("rl.eval_prompts", "rl.prompt_field", "rl.max_tokens"),
        "a prompt is answered in one reply, which rl.reward scores": rl.prompts
        and among("rl.eval_tasks", "rl.harnesses", "rl.judge_", "rl.verbosity_limit", "rl.mcp")
        + among("rl.sandbox_", "rl.warm_up_episodes"),
        "all of rl.eval_prompts are used": rl.prompts
        and rl.eval_prompts
        and among("rl.eval_count"),
        "RL makes its own data": is_rl
        and not (rl.prompts and is_warmed_up)
        and among("data.train", "data.weights", "data.eval", "data.holdout", "eval.max_tokens"),
        "there is no rl.judge_url": rl.tasks and not rl.judge_url and among("rl.judge_model"),
        "there is no rl.sandbox_url": rl.tasks
        and not rl.sandbox_url
        and among("rl.sandbox_template"),
        "there are no rl.teachers": is_rl and not rl.teachers and among("rl.teacher_clip"),
        "data.eval is given": not is_rl
        and data.eval
        and len(listed(data.train)) == 1
        and among("data.holdout") * (data.holdout != TrainConfig.data.holdout),
        "the model or the token store has its own tokenizer": tokenizer_is_given
        and not is_warmed_up
        and among("data.tokenizer", "data.vocab_size"),
        "data.tokenizer is not bpe": not tokenizer_is_given
        and data.tokenizer != "bpe"
        and among("data.vocab_size"),
        "the model in init_from decides its own shape": config.init_from
        and [key for key in among("model.") if key not in own and given[key] != used[key]],
        "no layer is sparse": "S" not in model.layers
        and not config.init_from
        and among(*(f"model.{key}" for key in INDEXER_KEYS)),
        "model.vision_layers is 0": not model.vision_layers
        and not config.init_from
        and among(*(f"model.{key}" for key in VISION_KEYS)),
        "there is no model.lora_rank": not model.lora_rank and among("model.lora_alpha"),
        "LoRA trains only its adapters, by AdamW": model.lora_rank
        and among("optimizer.momentum", "optimizer.offload", "optimizer.qk_clip")
        + ["optimizer.weight_decay"] * (type(decay) is float and decay > 0)
        + among("optimizer.balance_experts") * bool(config.optimizer.balance_experts),
        "the model has no multi-token prediction layer, or LoRA or RL leaves it as it is": (
            not model.mtp or model.lora_rank or (is_rl and config.init_from and not is_warmed_up)
        )
        and among("optimizer.mtp_weight"),
        "optimizer.name is adamw": config.optimizer.name == "adamw"
        and among("optimizer.momentum", "optimizer.offload"),
        "optimizer.schedule is not wsd": config.optimizer.schedule != "wsd"
        and among("optimizer.decay_fraction"),
        "optimizer.schedule is constant": config.optimizer.schedule == "constant"
        and among("optimizer.final_fraction"),
        "data.preferences is off": not data.preferences and among("optimizer.dpo_beta"),
        "DPO leaves multi-token prediction as it is": data.preferences
        and model.mtp
        and among("optimizer.mtp_weight"),
        "profile.steps is 0": not config.profile.steps and among("profile.start"),
    }
    return [f"Not used, since {why}: {', '.join(keys)}." for why, keys in reasons.items() if keys]
