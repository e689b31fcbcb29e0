"""Which modules a PEFT LoRA config adapts."""

import re
from collections.abc import Mapping

from perfd.flops._config import Config
from perfd.flops._shapes import Linear

_EMBEDDINGS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings")
_TASKS_WITHOUT_LM_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")
_MIXTRALS_OLDER_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Lora:
    """Matches module names as PEFT does, after replacing their beginnings as `prefixes` says."""

    def __init__(self, given: object, prefixes: Mapping[str, str] | None = None) -> None:
        if type(given) is int:
            if given < 1:
                raise ValueError(f"LoRA's rank must be 1 or more, not {given}")
            given = {"r": given, "target_modules": "all-linear"}
        self.config = config = Config.load(given, "adapter_config.json")
        if self._word("peft_type") not in (None, "LORA"):
            config.refuse("peft_type")
        if config.get("target_parameters"):
            raise config.error(
                "target_parameters",
                "is set, as PEFT does for experts. To count those as plain adapters, pass the "
                "rank alone, or a dict of r and target_modules",
            )
        config.refuse("use_dora", "rank_pattern", "layer_replication")
        if not config.get("target_modules"):
            raise config.error("target_modules", "is not set. get_peft_model() fills it in")
        self.is_expression = isinstance(config.get("target_modules"), str)
        self.rules_out_lm_head = self._word("task_type") in _TASKS_WITHOUT_LM_HEAD
        self._prefixes = prefixes or {}
        self._rank = config.size("r")
        self._layers = config.indices("layers_to_transform")
        self._saved = config.texts("modules_to_save")
        self._is_all = config.get("target_modules") == "all-linear"
        self._targets, self._excluded = map(self._pattern, ("target_modules", "exclude_modules"))

    def _word(self, key: str) -> object:
        return getattr(self.config.get(key), "value", self.config.get(key))  # of an enum

    def _pattern(self, key: str) -> re.Pattern[str]:
        """A string is an expression for the whole name. A list holds endings."""
        if not isinstance(given := self.config.get(key), str):
            names = self.config.texts(key)
            names += [new for old, new in _MIXTRALS_OLDER_NAMES.items() if old in names]
            given = rf"(.*\.)?({'|'.join(map(re.escape, names))})" if names else ""
        try:
            return re.compile(given)
        except re.error as error:
            raise self.config.error(key, f"is no regular expression: {error}") from None

    @property
    def reaches_the_input(self) -> bool:
        """Whether it trains something ahead of the first layer's linears."""
        return (
            any(
                self.saves(name) or self._targets.fullmatch(f"model.{name}") for name in _EMBEDDINGS
            )
            or self.saves("input_layernorm")
            or self.config.get("bias") == "all"
            or bool(self.config.get("trainable_token_indices"))
        )

    def saves(self, name: str) -> bool:
        return any(f"{saved}." in f"{name}." for saved in self._saved)

    def rank(self, linear: Linear, layer: int | None) -> int:
        """0 for a linear without an adapter."""
        name = linear.name
        for prefix, replacement in self._prefixes.items():
            if linear.name.startswith(prefix):
                name = replacement + linear.name.removeprefix(prefix)
        is_target = linear.takes_lora if self._is_all else self._targets.fullmatch(name)
        is_left_out = self._excluded.fullmatch(name) or self.saves(name)
        is_elsewhere = self._layers and layer not in self._layers
        return self._rank if is_target and not is_left_out and not is_elsewhere else 0
