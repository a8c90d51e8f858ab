"""A tokenizer in the style of Llama 2 and Mistral: "▁" for spaces, byte fallback, and a BOS."""

import functools
import json

from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers

from tests.support.backends import CHAT_TEMPLATE, CORPUS, scripted_bundle


@functools.cache
def sentencepiece_tokenizer():
    normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    learner = Tokenizer(models.BPE())
    learner.normalizer = normalizer
    words = " ".join(CORPUS).encode("ascii", "ignore").decode().split()
    learner.train_from_iterator(words, trainers.BpeTrainer(vocab_size=140, show_progress=False))
    learned = json.loads(learner.to_str())["model"]

    special = ["<unk>", "<s>", "</s>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(merge) for merge in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizer
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


def sentencepiece_bundle(chat_template=CHAT_TEMPLATE):
    return scripted_bundle(
        sentencepiece_tokenizer(), chat_template=chat_template, eos="</s>", bos="<s>"
    )
