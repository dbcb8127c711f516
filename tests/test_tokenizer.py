import pytest

from tests.tiny_model import BOS, EOS, OTHER_EOS, make_tokenizer, write_model
from triton_shard.errors import RowError
from triton_shard.text.chat import ChatTemplate, checked_messages
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("template_in", ["chat_template.jinja", "tokenizer_config.json"])
def test_the_chat_template_is_found_in_either_place(tmp_path, template_in):
    tokenizer = Tokenizer(read_tokenizer_spec(write_model(tmp_path / "model", template_in)))
    assert tokenizer.draft_chat(HI).text == "<s>[user] Hi\n[assistant]"


def test_a_missing_chat_template_is_named(tmp_path):
    tokenizer = Tokenizer(read_tokenizer_spec(write_model(tmp_path / "model", template_in=None)))
    with pytest.raises(RowError, match="no chat template"):
        tokenizer.draft_chat(HI)


def test_eos_ids_come_from_the_tokenizer_and_the_generation_config(tmp_path):
    folder = write_model(tmp_path / "model")
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {OTHER_EOS}}}')
    assert Tokenizer(read_tokenizer_spec(folder)).spec.eos_ids == {EOS, OTHER_EOS}


def test_truncation_saved_in_the_file_does_not_cut_prompts(tmp_path):
    folder, saved = write_model(tmp_path / "model"), make_tokenizer()
    saved.enable_truncation(4)
    saved.enable_padding(length=64)
    saved.save(str(folder / "tokenizer.json"))
    prompt_ids = Tokenizer(read_tokenizer_spec(folder)).encode("abcdefgh").ids
    assert (prompt_ids[0], len(prompt_ids)) == (BOS, 10)


def test_templates_get_the_helpers_that_they_are_written_for():
    source = "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    assert ChatTemplate(source, {}).render([{"role": "<é>"}, {}]) == '{"role": "<é>"}'
    with pytest.raises(RowError, match="roles must alternate"):
        ChatTemplate("{{ raise_exception('roles must alternate') }}", {}).render(HI)


def test_templates_are_sandboxed():
    with pytest.raises(RowError, match="unsafe"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}).render(HI)


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert checked_messages([{"role": "user", "content": parts}]) == [{"role": "user", "content": "a\nb"}]


@pytest.mark.parametrize(
    "messages",
    ["Hi", [], ["Hi"], [{"from": "human", "value": "Hi"}], [{"role": "user", "content": [{"type": "image_url"}]}]],
)
def test_messages_that_a_template_would_misprint_are_refused(messages):
    with pytest.raises(RowError, match="messages"):
        checked_messages(messages)
