"""Stands in for a pipeline's tokenizers, whose vocabularies are not fetched. A cost follows from lengths alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

PROMPT_TOKENS = 64


class Encoding(dict[str, torch.Tensor]):
    """Pipelines read its entries as attributes too."""

    def __getattr__(self, name: str) -> torch.Tensor:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def to(self, *args: Any, **kwargs: Any) -> Encoding:
        return Encoding({name: tensor.to(*args, **kwargs) for name, tensor in self.items()})


class Tokenizer:
    """Every text has `prompt_tokens` tokens, and is cut and padded as the pipeline asks."""

    pad_token_id = 0

    def __init__(self, model_max_length: int) -> None:
        self.model_max_length = model_max_length
        self.prompt_tokens = PROMPT_TOKENS
        self.added_tokens_encoder: dict[str, int] = {}

    def __call__(
        self, text: str | Sequence[str], padding: object = False, max_length: int | None = None, **options: Any
    ) -> Encoding:
        limit = max_length or self.model_max_length
        tokens = min(self.prompt_tokens, limit) if options.get("truncation") else self.prompt_tokens
        mask = torch.arange(limit if padding == "max_length" else tokens) < tokens
        mask = mask.long().repeat(1 if isinstance(text, str) else len(text), 1)
        return Encoding(input_ids=mask.clone(), attention_mask=mask)

    def tokenize(self, text: str) -> list[str]:
        return text.split()

    def batch_decode(self, ids: Any, **options: Any) -> list[str]:
        return [""] * len(ids)

    def apply_chat_template(self, messages: Sequence[Any], tokenize: bool = True, **options: Any) -> Any:
        texts = "" if isinstance(messages[0], dict) else [""] * len(messages)
        return self(texts, **options) if tokenize else texts
