"""A backend whose logits hash every cache slot that they can see, so any stale slot shows."""

import zlib

import numpy as np

from exlkit.backends.protocol import Limits

VOCAB = 6


def logits_after(slots):
    seed = zlib.crc32(np.array(slots, np.int64).tobytes())
    return np.array([(seed >> 5 * i) % 32 / 8 for i in range(VOCAB)], np.float32)


def slot_for(token, earlier, adapter):
    """As in a real model, what is cached depends on all that came before, and on the adapter."""
    return zlib.crc32(np.array([*earlier, token], np.int64).tobytes() + str(adapter).encode())


def naive_logits(tokens, adapter=None):
    slots = []
    for token in tokens:
        slots.append(slot_for(token, slots, adapter))
    return logits_after(slots)


class FakeBackend:
    description = "fake"
    weight_bytes = 0
    cache_bytes = 0
    runtime = None

    def __init__(self, page_size=4, pages=16, max_spans=4, max_tokens=8):
        self.limits = Limits(
            page_size=page_size,
            pages=pages,
            max_spans=max_spans,
            max_tokens=max_tokens,
            vocab_size=VOCAB,
        )
        self.cache = np.full((pages, page_size), -1, np.int64)
        self.passes = []
        self.copies = 0

    def forward(self, spans):
        size = self.limits.page_size
        assert 0 < len(spans) <= self.limits.max_spans
        assert sum(len(span.tokens) for span in spans) <= self.limits.max_tokens
        self.passes.append([len(span.tokens) for span in spans])
        rows = []
        for span in spans:
            assert 0 <= span.logits <= len(span.tokens) > 0
            for position, token in enumerate(span.tokens, span.start):
                slot = slot_for(token, self.visible(span, position), span.adapter)
                self.cache[span.pages[position // size], position % size] = slot
        for span in spans:
            end = span.start + len(span.tokens)
            rows += [logits_after(self.visible(span, end - i)) for i in range(span.logits)][::-1]
        return np.array(rows, np.float32).reshape(-1, VOCAB)

    def visible(self, span, count):
        return self.cache[list(span.pages)].ravel()[:count].tolist()

    def copy(self, source, target, count):
        self.copies += 1
        self.cache[target, :count] = self.cache[source, :count]

    def close(self):
        del self.cache


class Letters:
    """A tokenizer in which token 0 is "a", 1 is "b", and so on."""

    special_token_ids = frozenset()

    def token_bytes(self, token):
        return bytes([97 + token])
