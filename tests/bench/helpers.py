from tests.data.tokenizer import tokenizer_for
from tests.tiny_models import tiny_model

TEXTS = ["a cat", "the dog ran home", "no", "rain fell all night, and the river rose.", "we won"]


def saved(folder, family, **options):
    tiny_model(family, **options).save_pretrained(folder)
    tokenizer_for().save_pretrained(folder)
    return folder
