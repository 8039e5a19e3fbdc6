"""The cache that a model's `forward` takes."""

from gpt1.model.inputs import Inputs
from gpt1_kernels.decode import Cache


class KVCache(Cache):
    """The keys and values of up to `capacity` tokens a row, padding included. Pass it to the model as `cache=`.

    Each call continues the last. Positions count real tokens only, so padding moves nothing. A CUDA graph can replay
    a call.
    """

    def admit(self, inputs: Inputs) -> Inputs:
        """Give the new tokens their slots, and their positions unless they have some."""
        if inputs.document_ids is not None:
            raise ValueError("a cache holds one document a row; it cannot take document_ids")
        if (rows := inputs.shape[:-1].numel()) != self.rows:
            raise ValueError(f"the input has {rows} rows; the cache has {self.rows}")
        positions = self.advance(inputs.shape[-1], inputs.key_mask)
        return inputs._replace(position_ids=positions) if inputs.position_ids is None else inputs
