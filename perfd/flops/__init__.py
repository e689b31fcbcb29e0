"""Computes training FLOPs from a model's config. Only `count` needs torch.

model = perfd.flops.from_config("path/to/config.json")
perfd.client.report(step, **model.batch(lengths))
"""

from perfd.flops._build import from_config
from perfd.flops._config import ConfigError
from perfd.flops._count import count
from perfd.flops._families import MODEL_TYPES
from perfd.flops._model import Model

__all__ = ["MODEL_TYPES", "ConfigError", "Model", "count", "from_config"]
