"""What Lora makes of text, documents and chats, with a tiny base whose tokens are words."""

import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from fedstride import FedstrideError, Site
from fedstride.common.training.batches import Batches
from fedstride.common.training.evaluation import evaluate
from fedstride.lora import Lora

WORDS = ["?", "<s>", "</s>", "system", "user", "assistant", *"abcdefgh"]
TEMPLATE = (
    "<s> {% for m in messages %}{{ m.role }} {{ m.content }} </s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def tiny(folder, template=TEMPLATE, **options):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder / "base")
    return type("Tiny", (Lora,), {"base": str(folder / "base")})(
        **{"context": 16, "held_out": 0} | options
    )


def site_with(folder, data, name="data.jsonl"):
    text = data if isinstance(data, str) else "\n".join(map(json.dumps, data))
    (folder / name).write_bytes(text.encode())
    return Site("a", folder / name, 0, 1)


def shown(blocks):
    """Each block's words without its padding, and the words that it is scored on."""
    return [
        tuple(" ".join(WORDS[token] for token in row if token > 0) for row in block)
        for block in blocks
    ]


def chat(*contents, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[i % 2], each), strict=True)) for i, each in enumerate(contents)]


def test_each_block_of_a_text_starts_as_the_tokenizer_does(tmp_path):
    blocks = tiny(tmp_path, context=3).train_data(site_with(tmp_path, "a b c d e f", "text"))
    assert shown(blocks) == [("<s> a b", "b c"), ("<s> c d", "d e")]
    assert blocks[0][1].tolist() == [-100, WORDS.index("b"), WORDS.index("c")]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat("a b", "c")},
        {"messages": chat([{"type": "text", "text": "a b"}], "c", "unanswered")},
        {"conversations": chat("a b", "c", keys=("from", "value"), roles=("Human ", "gpt"))},
        {"prompt": "a b", "completion": "c"},
        {"prompt": chat("a b"), "completion": chat("", "c")[1:]},
        {"instruction": "a", "input": "b", "output": "c", "text": "h"},
    ],
)
def test_a_chat_gets_the_template_and_only_the_answer_is_scored(tmp_path, record):
    blocks = tiny(tmp_path).train_data(site_with(tmp_path, [record]))
    assert shown(blocks) == [("<s> user a b </s> assistant c", "c </s>")]
    assert blocks[0][1][5] == WORDS.index("c")  # what follows "assistant"


def test_every_answer_is_scored_once_however_the_chat_is_cut(tmp_path):
    site = site_with(tmp_path, [{"system": "h", "messages": chat("a", "b", "c", "d")}])
    assert [scored for _, scored in shown(tiny(tmp_path).train_data(site))] == ["b </s> d </s>"]
    assert shown(tiny(tmp_path, context=5).train_data(site)) == [
        ("<s> a </s> assistant b", "b </s>"),
        ("<s> assistant d", "d </s>"),
    ]


def test_a_template_that_rewrites_earlier_turns_gives_a_block_for_each_answer(tmp_path):
    thinking = "{{ 'h ' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    task = tiny(tmp_path, TEMPLATE.replace("{{ m.content }}", thinking))
    assert shown(
        task.train_data(site_with(tmp_path, [{"messages": chat("a", "b", "c", "d")}]))
    ) == [
        ("<s> user a </s> assistant h b", "h b </s>"),
        ("<s> user a </s> assistant b </s> user c </s> assistant h d", "h d </s>"),
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.jsonl", '\ufeff{"text": "a b"}\r\n\r\n{"text": "c\u2028d"}\r\n'),
        ("data.txt", '{"text": "a b"}\n{"text": "c d"}'),
        ("data.json", json.dumps([{"text": "a b"}, {"text": "c d"}], indent=2)),
    ],
)
def test_documents_need_no_template_and_whole_ones_are_held_out(tmp_path, name, text):
    task, site = tiny(tmp_path, None, held_out=0.5), site_with(tmp_path, text, name)
    assert shown(task.train_data(site)) == [("<s> a b", "b </s>")]
    assert shown(task.test_data(site)) == [("<s> c d", "d </s>")]


@pytest.mark.parametrize(
    ("template", "line", "cause"),
    [
        (TEMPLATE, '{"text": "a', "it is not JSON"),
        (TEMPLATE, "7", "not a JSON object"),
        (TEMPLATE, '{"title": "a"}', 'it needs "messages"'),
        (TEMPLATE, '{"messages": [{"content": "a"}]}', "message 1 needs a role"),
        (TEMPLATE, '{"messages": [{"role": "user"}]}', "content of a message is missing"),
        (TEMPLATE, json.dumps({"messages": chat("a")}), "no answer"),
        (None, '{"prompt": "a", "completion": "b"}', "the base has no chat template"),
        ("{{ raise_exception('Not so') }}", '{"prompt": "a", "completion": "b"}', "Not so"),
    ],
)
def test_a_record_that_cannot_be_used_is_named_by_its_line(tmp_path, template, line, cause):
    site = site_with(tmp_path, f'{{"text": "a"}}\n\n{line}\n{{"text": "b"}}\n')
    with pytest.raises(FedstrideError, match=f"line 3 .*{cause}"):
        tiny(tmp_path, template).train_data(site)


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_the_score_is_the_mean_loss_of_the_answers_at_any_batch_size(tmp_path, batch_size):
    answers = "b", "c d e f g", "h a"
    site = site_with(tmp_path, [{"prompt": "a", "completion": each} for each in answers])
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_embd=8, n_layer=1, n_head=1, initializer_range=1.0
    )
    model, task, expected = transformers.GPT2LMHeadModel(config).eval(), tiny(tmp_path), 0
    for answer in answers:  # alone and unpadded, by the model's own loss
        words = f"<s> user a </s> assistant {answer} </s>".split()
        tokens = torch.tensor([[WORDS.index(word) for word in words]])
        labels = tokens.where(torch.arange(len(words)) >= 5, -100)
        expected += model(tokens, labels=labels).loss.item() / len(answers)
    batches = Batches(task.train_data(site), batch_size, torch.device("cpu"))
    assert evaluate(task, model, batches.counted()).means["loss"] == pytest.approx(
        expected, rel=1e-5
    )
