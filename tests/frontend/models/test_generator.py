import tracemalloc

import numpy as np
import pytest

import lodflow as lf
from lodflow import datasets, errors, models
from lodflow.models import decoding, generator

NAMES = ["gpt2-generate", "llama-generate", "t5-generate", "flan-t5-generate"]


@pytest.fixture(scope="module")
def llama(tiny):
    return models.Generator(tiny("llama-generate"))


@pytest.mark.parametrize("name", NAMES)
def test_every_way_of_decoding_gives_the_text_of_transformers(name, tiny, recorded, monkeypatch):
    generate, results = models.Generator(tiny(name)), recorded(name)
    for rows in (64, 2):
        monkeypatch.setattr(generator, "BATCH_ROWS", rows)
        for way, case in results["decodings"].items():
            found = generate(results["prompts"], max_new_tokens=10, **case["options"])
            assert found == case["texts"], way


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_xla_generates_the_same(name, tiny, recorded):
    pytest.importorskip("jax")
    results = recorded(name)
    with lf.use_backend("jax"):
        found = models.Generator(tiny(name))(results["prompts"], max_new_tokens=10)
    assert found == results["decodings"]["greedy"]["texts"]


def test_samples_follow_the_filtered_distribution(llama):
    logits = llama.model(llama.tokenizer(["the"])[0]).numpy()[-1]
    best = np.argsort(-logits)[:3]
    chances = np.exp(logits[best] / 2) / np.exp(logits[best] / 2).sum()
    drawn = llama(["the"] * 600, max_new_tokens=1, temperature=2, top_k=3, seed=1)
    shares = [drawn.count(llama.tokenizer.decode([token])) / 600 for token in best]
    assert sum(shares) == pytest.approx(1) and shares == pytest.approx(chances, abs=0.07)


def test_a_sample_follows_the_seed_and_not_the_batch(llama):
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "top_p": 0.9}
    both = llama(["fog", "the ferry"], seed=3, **options)
    assert [llama(x, seed=3, **options) for x in ("fog", "the ferry")] == both
    assert llama("fog", seed=4, **options) != both[0]
    lf.seed(5)
    first, second = llama("fog", **options), llama("fog", **options)
    lf.seed(5)
    assert llama("fog", **options) == first != second
    assert llama("fog", temperature=0) == llama("fog")


@pytest.mark.parametrize("name", ["gpt2-generate", "flan-t5-generate"])
def test_the_pieces_of_a_stream_join_to_the_text(name, tiny):
    generate, prompts = models.Generator(tiny(name)), ["the", "fog", "é", "late"] * 5
    options = {"max_new_tokens": 20, "temperature": 5.0, "top_k": 0, "seed": 0}
    joined = [""] * len(prompts)
    for at, piece in generate.stream(prompts, **options):
        joined[at] += piece
    assert joined == generate(prompts, **options)
    assert "".join(generate.stream("the", **options)) == joined[0]


def test_a_stream_is_lazy_and_two_may_be_read_in_turn(tiny):
    generate = models.Generator(tiny("gpt2-generate"))
    streams = [generate.stream(x, max_new_tokens=6) for x in ("fog", "where is my parcel? it")]
    joined = ["".join(pieces) for pieces in zip(*zip(*streams, strict=True), strict=True)]
    assert joined == generate(["fog", "where is my parcel? it"], max_new_tokens=6)


def test_a_chat_goes_through_the_template(llama, recorded, tiny):
    question, prompt = "where is the fog?", recorded("llama-generate")["chat"]
    conversation = [{"role": "user", "content": question}]
    assert llama.tokenizer.chat_prompt(conversation) == prompt
    options = {"max_new_tokens": 5, "min_new_tokens": 5}
    wanted = llama(prompt, **options)
    assert llama(question, chat=True, **options) == llama(conversation, **options) == wanted
    assert llama([conversation], **options) == [wanted] != [llama(question, **options)]
    with pytest.raises(errors.ArgumentError, match="has no chat template"):
        models.Generator(tiny("t5-generate"))("a", chat=True)


def test_the_marks_of_answers_in_a_template_are_passed_over(changed):
    template = "a {%- generation %}{{ messages[0].content }}{% endgeneration -%} c"
    (changed("gpt2-generate") / "chat_template.jinja").write_text(template)
    tokenizer = models.load(changed("gpt2-generate")).tokenizer
    assert tokenizer.chat_prompt([{"role": "user", "content": "b"}]) == "abc"


def test_a_template_cannot_reach_python(changed, tmp_path):
    folder, marker = changed("gpt2-generate"), tmp_path / "made"
    template = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(marker)!r}) }}}}"
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(errors.ArgumentError, match=r"chat template .* unsafe"):
        models.Generator(folder)("a", chat=True)
    assert not marker.exists()


def test_a_long_prompt_keeps_its_end(llama):
    ids = llama.tokenizer.encode(["the fog left " * 40 + "late"], None)[0].ids
    with pytest.warns(datasets.DataWarning, match="1 of 1 text was cut to 59 tokens"):
        found = llama(llama.tokenizer.decode(ids), max_new_tokens=5)
    assert found == llama(llama.tokenizer.decode(ids[-59:]), max_new_tokens=5)


def test_a_token_costs_no_copy_of_the_cache(changed):
    model = models.load(changed("llama-generate", max_position_embeddings=4096))
    steps = decoding.Decoding(decoding.Programs(model), [[7] * 1000] * 4, 0, new_rows=40)
    steps.first()
    steps.next([0, 1, 2, 3], [5, 6, 7, 8])
    tracemalloc.start()
    for parents in ([0, 1, 2, 3], [3, 3, 0, 1], [2, 0]):
        steps.next(parents, [9] * len(parents))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 1000 * 2 * 2 * 16 * 4 / 2  # half the keys and values; ids take the rest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 5}, "Did you mean 'max_new_tokens'"),
        ({"max_new_tokens": 64}, "together may have 64"),
        ({"max_new_tokens": -1}, "0 or more"),
        ({"top_p": 2}, "from 0 to 1"),
        ({"seed": 1}, "seed is for sampling"),
        ({"top_k": 5, "do_sample": False}, "top_k is for sampling"),
        ({"top_k": 5, "num_beams": 2}, "beams and sampling"),
        ({"length_penalty": 2}, "is for beams"),
    ],
)
def test_options_are_honoured_or_refused(options, message, llama):
    with pytest.raises(errors.ArgumentError, match=message):
        llama("the", **options)


def test_the_models_own_settings_are_honoured_or_refused(changed, recorded):
    results, file = recorded("gpt2-generate"), "generation_config.json"
    case = results["decodings"]["penalised"]
    folder = changed("gpt2-generate", file, do_sample=True, min_p=0.1, **case["options"])
    generate = models.Generator(folder)
    assert generate(results["prompts"], max_new_tokens=10) == case["texts"]
    with pytest.raises(errors.UnsupportedError, match="min_p"):
        generate("the", do_sample=True)
    with pytest.raises(errors.UnsupportedError, match="bad_words_ids"):
        models.Generator(changed("gpt2-generate", file, bad_words_ids=[[5]]))("the")
