"""Where the classes that stored pickles name have moved. A pickled model holds each class's module and name."""

import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType

_STOCK_GPT1 = "transformers.models.openai.modeling_openai"
_MOVED_MODULES = {
    "gpt1.block": "gpt1.model.modules",
    "gpt1.config": "gpt1.model.config",
    "gpt1.heads": "gpt1.model.heads",
    "gpt1.hf_classes": "gpt1.hf.openai_gpt",
    "gpt1.model.habits": "gpt1.hf.habits",
    "gpt1.tasks.predictor": "gpt1.tasks.predicting.predictor",
    "gpt1.tasks.transform": "gpt1.tasks.predicting.sequences",
    "gpt1.tasks.zero_shot": "gpt1.tasks.predicting.zero_shot",
}
_MOVED_CLASSES = {
    "gpt1.model.GPT": "gpt1.gpt.GPT",
    "gpt1.model.outputs.TrainerOutput": "gpt1.model.outputs.Output",
    **{f"gpt1.hf.openai_gpt.{name}": f"{_STOCK_GPT1}.{name}" for name in ("Attention", "MLP", "Block")},
}


def moved_from(module: str) -> Callable[[str], type]:
    """The `__getattr__` of a module that classes have left."""

    def find(name: str) -> type:
        if module in _MOVED_MODULES and not name.startswith("__"):
            return pkgutil.resolve_name(f"{_MOVED_MODULES[module]}:{name}")
        if path := _MOVED_CLASSES.get(f"{module}.{name}"):
            return pkgutil.resolve_name(path)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


for _old in _MOVED_MODULES:
    sys.modules[_old] = ModuleType(_old)
    vars(sys.modules[_old])["__getattr__"] = moved_from(_old)
