"""A WordPiece tokenizer that needs no download."""

import string

import transformers


def tokenizer_for(words=()):
    """It knows `words` whole, and spells any other word letter by letter."""
    letters = string.ascii_lowercase
    tokens = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", ".", ",", *letters, *(f"##{letter}" for letter in letters)]
    return transformers.BertTokenizer(vocab={token: n for n, token in enumerate(dict.fromkeys([*tokens, *words]))})
