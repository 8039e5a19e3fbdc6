"""The model. `modules.py` reads top to bottom; `fusion.py` and `layers.py` choose between fused ops and modules."""

from gpt1.model.config import Config
from gpt1.model.layers import language_model_loss
from gpt1.model.modules import Backbone, LanguageModel, Projection
from gpt1.model.outputs import BackboneOutput, Output
from gpt1.pickles import moved_from

__all__ = ["Backbone", "BackboneOutput", "Config", "LanguageModel", "Output", "Projection", "language_model_loss"]
__getattr__ = moved_from(__name__)
