"""Conversations: lists of messages, as chat models are trained and served on."""

from typing import TYPE_CHECKING, Any, NamedTuple

from headwise.data.text import quote

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_FORMS = (("role", "content"), ("from", "value"))  # OpenAI's and ShareGPT's
_ROLES = {"human": "user", "gpt": "assistant"}


class Turn(NamedTuple):
    role: str
    content: str


def is_chat(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(set(form) <= {str(key).casefold() for key in first} for form in _FORMS)


def turns_of(value: Any) -> tuple[Turn, ...]:
    return tuple(map(_turn, value)) if is_chat(value) else ()


def rendered(turns: tuple[Turn, ...], tokenizer: "Tokenizer | None") -> str | None:
    """Through the chat template, special tokens and all. None if this is no chat, or there is no template."""
    if not turns or tokenizer is None or not getattr(tokenizer, "chat_template", None):
        return None
    from jinja2 import TemplateError  # torch requires it

    try:
        return str(tokenizer.apply_chat_template([turn._asdict() for turn in turns], tokenize=False))
    except TemplateError as error:
        raise ValueError(f"the model's chat template refuses this chat ({error}): mend it, or remove it") from None


def _turn(message: object) -> Turn:
    fields = {key.casefold(): value for key, value in message.items()} if isinstance(message, dict) else {}
    role, content = next(((fields[who], fields.get(what)) for who, what in _FORMS if who in fields), (None, None))
    if isinstance(content, list):  # parts, of which some may be pictures
        content = "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)
    if not isinstance(role, str) or not isinstance(content, str | None):
        raise ValueError(f'{quote(message)} is not a message: write it as {{"role": "user", "content": "..."}}')
    role = role.strip().casefold()
    return Turn(_ROLES.get(role, role), content or "")
