"""Embeds class names with OWL-ViT's text encoder."""

import functools
import threading
from collections.abc import Sequence

import numpy as np
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from data.errors import InputError
from data.vocabulary import canonicalize_name
from visrel.detector.owlvit.network import BASE, SOURCE, TextEncoder

_START, _END = "<|startoftext|>", "<|endoftext|>"
_WORD_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_BATCH_SIZE = 256

_embeddings: dict[str, np.ndarray] = {}
_lock = threading.Lock()


@functools.cache
def load_tokenizer() -> tokenizers.Tokenizer:
    """Assembles CLIP's byte-pair tokenizer, because the hub repository has no `tokenizer.json`."""
    files = (str(SOURCE.download(name)) for name in ("vocab.json", "merges.txt"))
    model = tokenizers.models.BPE.from_file(*files, unk_token=_END, end_of_word_suffix="</w>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_WORD_PATTERN), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    special_tokens = [(token, tokenizer.token_to_id(token)) for token in (_START, _END)]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{_START} $A {_END}", special_tokens=special_tokens
    )
    return tokenizer


@functools.cache
def _load_encoder() -> TextEncoder:
    return TextEncoder.from_hub((None, None))


def embed_texts(texts: Sequence[str]) -> np.ndarray:
    """Returns `(num_texts, 512)` unit vectors. Each distinct text is encoded once per process."""
    keys = [canonicalize_name(text.replace("_", " ")) for text in texts]
    with _lock:
        new_keys = sorted(set(keys) - _embeddings.keys(), key=lambda key: (len(key), key))
        for start in range(0, len(new_keys), _BATCH_SIZE):
            batch = new_keys[start : start + _BATCH_SIZE]
            ids = _tokenize(batch)
            _embeddings.update(zip(batch, _load_encoder()(ids).numpy(), strict=True))
    return np.array([_embeddings[key] for key in keys], np.float32).reshape(-1, BASE.text_width)


def _tokenize(texts: list[str]) -> np.ndarray:
    """Returns `(num_texts, length)` int32 ids, padded with 0."""
    rows = [load_tokenizer().encode(text).ids for text in texts]
    ids = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for index, row in enumerate(rows):
        if len(row) > BASE.max_text_length:
            raise InputError(
                f"The class name {texts[index][:60]!r} is too long. The limit is "
                f"{BASE.max_text_length - 2} tokens, or about ten words."
            )
        ids[index, : len(row)] = row
    return ids
