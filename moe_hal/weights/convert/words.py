"""Unsigned codes of up to 8 bits in int32 words. They follow each other from the lowest bit, and may span two words."""

import torch
from torch import Tensor

from moe_hal.weights.nibbles import pack_nibbles, unpack_nibbles

WORD_BITS = 32
BIT_WIDTHS = range(2, 9)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // WORD_BITS)


def bits_for(name: str, words: int, count: int) -> int:
    """The width of `count` codes that take so many words. A short row may fit several, and the usual ones go first."""
    for bits in (4, 8, *BIT_WIDTHS):
        if words_for(count, bits) == words:
            return bits
    raise ValueError(f"{name} has {words} words for {count} values, which fits no width from 2 to 8 bits")


def bytes_of(name: str, words: Tensor) -> Tensor:
    """int32 [..., n] as uint8 [..., 4n], lowest byte first."""
    if words.dtype != torch.int32:
        raise TypeError(f"{name} must be int32, but is {words.dtype}")
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])


def unpack_words(name: str, words: Tensor, bits: int, count: int) -> Tensor:
    """uint8 [..., count]."""
    if words.shape[-1] != words_for(count, bits):
        raise ValueError(f"{name} has {words.shape[-1]} words for {count} values of {bits} bits")
    stream = bytes_of(name, words)
    if bits in (4, 8):
        return (stream if bits == 8 else unpack_nibbles(stream))[..., :count]
    starts = torch.arange(count, device=words.device) * bits
    low, high = starts // 8, (starts // 8 + 1).clamp(max=stream.shape[-1] - 1)
    pairs = stream[..., low].int() | stream[..., high].int() << 8
    return (pairs >> (starts % 8).int() & (1 << bits) - 1).to(torch.uint8)


def as_our_codes(name: str, words: Tensor, bits: int, count: int) -> tuple[Tensor, int]:
    """Nibbles for up to 4 bits and int8 for more, and what that has added to each code."""
    if bits == 4 and words.shape[-1] == words_for(count, bits):
        return bytes_of(name, words)[..., : -(-count // 2)], 0
    codes = unpack_words(name, words, bits, count)
    if bits < 4:
        return pack_nibbles(torch.nn.functional.pad(codes, (0, count % 2))), 0
    middle = 1 << bits - 1
    return (codes - middle).view(torch.int8), -middle
