"""The keys and values of the tokens so far, in the one layout that every decoder reads."""

import threading
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpt1_kernels.runtime.backend import is_capturing

# Not cuDNN's, which builds a plan for each new shape, and so for each prompt.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_choosing_backend = threading.Lock()  # the choice is the whole process's, so two threads must not restore each other's


class Cache:
    """A layer's keys and its values are each [rows, H, capacity, Dh], and a token's slot is its position.

    `lengths`, on the device, counts each row's real tokens, so a CUDA graph can replay a call.
    """

    @torch.inference_mode(False)  # or a later call outside that mode could not write to it
    def __init__(self, rows: int, capacity: int, device: torch.device | str | None = None) -> None:
        self.rows, self.capacity = rows, capacity
        self.lengths = torch.zeros(rows, dtype=torch.int32, device=device)
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._buffers: list[Tensor] = []
        self._row_numbers, self._slots = torch.arange(rows, device=device), torch.arange(capacity, device=device)
        # What the host knows: how many tokens a row has had, padding included. A graph's replays go uncounted.
        self._used, self._is_padded, self._is_captured = 0, False, False

    @torch.inference_mode(False)
    def allocate(self, layers: Sequence[int], *, heads: int, head_dim: int, dtype: torch.dtype) -> None:
        """One buffer for these layers, so that `reorder` moves them together."""
        buffer = self.lengths.new_zeros(len(layers), 2, self.rows, heads, self.capacity, head_dim, dtype=dtype)
        self._buffers.append(buffer)
        self.layers |= {layer: (buffer[i, 0].detach(), buffer[i, 1].detach()) for i, layer in enumerate(layers)}

    def advance(self, count: int, real: Tensor | None = None) -> Tensor:
        """Make room for `count` tokens a row, and give their positions. `real`, [rows, count], is False at padding."""
        capturing = is_capturing(self.lengths)
        start = 0 if capturing else self._used  # a full cache may be cleared before the graph is replayed
        if (end := start + count) > self.capacity:
            raise ValueError(f"the input makes {end} tokens; the cache has room for {self.capacity}")
        if capturing:
            self._is_captured = True
        else:
            self._used = end
        slots = positions = self.lengths[:, None] + self._slots[:count]
        if real is not None:
            # Padding takes the slots after the row's last real token, where the next call overwrites it.
            padding_so_far, self._is_padded = (~real).cumsum(1), True
            positions = (slots - padding_so_far).clamp(min=0)
            slots = torch.where(real, positions, (self.lengths + real.sum(1))[:, None] + padding_so_far - 1)
        self.lengths += count if real is None else real.sum(1)

        in_step = not (self._is_padded or self._is_captured)  # every row is known to have `start` tokens
        self._new = (slice(None), slice(start, end)) if in_step else (self._row_numbers[:, None], slots)
        self._seen = self.capacity if self._is_captured else end
        needs_mask = not in_step or (start > 0 and count > 1)
        self._visible = self._slots[: self._seen] <= slots[:, None, :, None] if needs_mask else None
        return positions

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store the keys and values of the tokens that `advance` was told of, and attend. All are [rows, T, H, Dh]."""
        if layer not in self.layers:
            self.allocate([layer], heads=k.shape[2], head_dim=k.shape[3], dtype=k.dtype)
        keys, values = self.layers[layer]
        keys.transpose(1, 2)[self._new], values.transpose(1, 2)[self._new] = k, v
        inputs = q.transpose(1, 2), keys[:, :, : self._seen], values[:, :, : self._seen], self._visible
        is_causal = self._visible is None and q.shape[1] > 1
        if not q.is_cuda:
            return F.scaled_dot_product_attention(*inputs, is_causal=is_causal).transpose(1, 2)
        with _choosing_backend, sdpa_kernel(_BACKENDS):
            return F.scaled_dot_product_attention(*inputs, is_causal=is_causal).transpose(1, 2)

    def clear(self) -> None:
        """Start again, in the same memory."""
        self.lengths.zero_()
        self._used, self._is_padded = 0, False

    def reorder(self, rows: Tensor, filled: int | None = None) -> None:
        """Row i goes on from row `rows[i]`, as in a beam search. No row is longer than `filled`."""
        moved = (rows != self._row_numbers).nonzero()[:, 0] if rows.is_cpu else slice(None)  # no host sync on a GPU
        for buffer in self._buffers:
            buffer[:, :, moved, :, :filled] = buffer[:, :, rows[moved], :, :filled]
        self.lengths.copy_(self.lengths[rows])
