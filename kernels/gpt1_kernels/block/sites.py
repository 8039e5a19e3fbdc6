"""A stack of blocks draws one seed. Each of its dropout masks has a site of its own under that seed."""

from typing import NamedTuple

from gpt1_kernels.runtime.records import Varying

_GROUP = 1 << 20  # sites; the blocks' own come first, then two groups for adapters


class Sites(NamedTuple):
    """One block's three, and those of its adapters. With Q, K and V apart, `qkv` is Q's."""

    attention_weights: Varying
    attention_branch: Varying
    mlp_branch: Varying
    qkv: Varying
    attn_proj: Varying
    fc: Varying
    mlp_proj: Varying
    k: Varying
    v: Varying


def sites_of(layer: int) -> Sites:
    own, adapters, apart = 3 * layer, _GROUP + 4 * layer, 2 * _GROUP + 2 * layer
    return Sites(own, own + 1, own + 2, adapters, adapters + 1, adapters + 2, adapters + 3, apart, apart + 1)
