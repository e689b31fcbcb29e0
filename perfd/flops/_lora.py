"""Which modules a PEFT LoRA config adapts."""

import re
from collections.abc import Mapping

from perfd.flops._config import Config
from perfd.flops._shapes import Linear

_EMBEDDINGS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings", "embeddings")
_TASKS_WITHOUT_LM_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")
# Those of Mixtral's experts and of GPT-NeoX's head, in transformers 4.
_OLDER_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "embed_out": "lm_head"}
# Each of these keys makes PEFT run other matmuls than plain LoRA's.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication"),
    *("arrow_config", "kasa_config", "monteclora_config", "velora_config"),
)


class Lora:
    """Matches module names as PEFT does, after replacing their beginnings as `prefixes` says."""

    def __init__(self, given: object, prefixes: Mapping[str, str] | None = None) -> None:
        if type(given) is int:
            if given < 1:
                raise ValueError(f"LoRA's rank must be 1 or more, not {given}")
            given = {"r": given, "target_modules": "all-linear"}
        self.config = config = Config.load(given, "adapter_config.json")
        if (method := self._word("peft_type")) not in (None, "LORA"):
            raise config.unsupported("peft_type", f"{method!r:.60}")
        if config.get("target_parameters"):
            raise config.error(
                "target_parameters",
                "is set, as PEFT does for experts. To count those as plain adapters, pass only the "
                "rank, or a dict of r and target_modules. docs/flops.md lists the families whose "
                "experts cannot be counted in either way",
            )
        config.refuse(*_VARIANTS)
        if config.get("init_lora_weights") == "mica":  # it freezes B
            raise config.unsupported("init_lora_weights", "'mica'")
        if not config.get("target_modules"):
            raise config.error("target_modules", "is not set. get_peft_model() fills it in")
        self.is_expression = isinstance(config.get("target_modules"), str)
        self.rules_out_lm_head = self._word("task_type") in _TASKS_WITHOUT_LM_HEAD
        self._prefixes = prefixes or {}
        self._ranks = self._rank_patterns()
        self._layers = config.indices("layers_to_transform")
        self._saved = self._names("modules_to_save")
        self._is_all = config.get("target_modules") == "all-linear"
        self._targets, self._excluded = map(self._pattern, ("target_modules", "exclude_modules"))

    def _word(self, key: str) -> object:
        return getattr(self.config.get(key), "value", self.config.get(key))  # of an enum

    def _names(self, key: str) -> list[str]:
        names = self.config.texts(key)
        return names + [new for old, new in _OLDER_NAMES.items() if old in names]

    def _pattern(self, key: str) -> re.Pattern[str]:
        """A string is an expression for the whole name. A list holds endings."""
        if not isinstance(given := self.config.get(key), str):
            names = self._names(key)
            given = rf"(.*\.)?({'|'.join(map(re.escape, names))})" if names else ""
        return self._compile(key, given)

    def _rank_patterns(self) -> list[tuple[re.Pattern[str], int]]:
        """Return patterns of module names with their ranks. The first that matches applies."""
        ranks = self.config.part("rank_pattern")
        special = (
            [
                (self._compile("rank_pattern", rf"(.*\.)?({ending})"), ranks.size(ending))
                for ending in self.config.get("rank_pattern")
            ]
            if ranks
            else []
        )
        return [*special, (re.compile(".*"), self.config.size("r"))]

    def _compile(self, key: str, expression: str) -> re.Pattern[str]:
        try:
            return re.compile(expression)
        except re.error as error:
            raise self.config.error(key, f"is not a regular expression: {error}") from None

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
        if not linear.is_module:
            return 0
        name = linear.name
        for prefix, replacement in self._prefixes.items():
            if linear.name.startswith(prefix):
                name = replacement + linear.name.removeprefix(prefix)
        is_target = linear.takes_lora if self._is_all else self._targets.fullmatch(name)
        is_left_out = self._excluded.fullmatch(name) or self.saves(name)
        is_elsewhere = self._layers and layer not in self._layers
        if not is_target or is_left_out or is_elsewhere:
            return 0
        return next(rank for pattern, rank in self._ranks if pattern.fullmatch(name))
