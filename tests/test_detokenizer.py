import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.tiny_model import BOS, ids, make_tokenizer
from triton_shard.text.detokenizer import Detokenizer, TokenBytes


def byte_level_tokenizer():
    """Trained on text that makes some tokens end inside a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=280, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator(["rain 雨 雪 雲 🌧 🌨 é è a雨 a雪 🌧雨 🌨雲"] * 5, trainer)
    return tokenizer


SENTENCEPIECE, BYTE_LEVEL = make_tokenizer(), byte_level_tokenizer()


def pieces(tokenizer, token_ids, prompt_ids=()):
    return list(map(Detokenizer(TokenBytes(tokenizer), prompt_ids).feed, token_ids))


def test_spaces_between_words():
    words = ids(" Rain", " falls", " softly")
    assert "".join(pieces(SENTENCEPIECE, words)) == SENTENCEPIECE.decode(words) == "Rain falls softly"


def test_the_first_word_keeps_its_space_only_after_text():
    assert pieces(SENTENCEPIECE, ids(" four"), prompt_ids=ids(BOS, "i", "s")) == [" four"]
    assert pieces(SENTENCEPIECE, ids(" four"), prompt_ids=[BOS]) == ["four"]


@pytest.mark.parametrize("tokenizer", [SENTENCEPIECE, BYTE_LEVEL], ids=["sentencepiece", "byte-level"])
@given(text=st.text(st.sampled_from("a 雨雪🌧é\n\ufffd") | st.characters(codec="utf-8")), data=st.data())
def test_the_stream_equals_one_decode_and_never_shows_half_a_character(tokenizer, text, data):
    token_ids = tokenizer.encode(text).ids
    whole = tokenizer.decode(token_ids)
    assert "".join(pieces(tokenizer, token_ids)) == whole
    assert whole.startswith("".join(pieces(tokenizer, token_ids[: data.draw(st.integers(0, len(token_ids)))])))


@given(st.lists(st.integers(0, BYTE_LEVEL.get_vocab_size() - 1)))
def test_invalid_bytes_are_replaced_as_the_tokenizer_replaces_them(token_ids):
    token_ids += BYTE_LEVEL.encode(".").ids
    assert "".join(pieces(BYTE_LEVEL, token_ids)) == BYTE_LEVEL.decode(token_ids)


def test_an_id_past_the_tokenizer_adds_nothing():
    """Models pad their embeddings, and may sample the padding."""
    assert "".join(pieces(SENTENCEPIECE, [*ids("h"), 10**6, *ids("i")])) == "hi"
