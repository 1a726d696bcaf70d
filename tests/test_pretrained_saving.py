"""A saved folder holds one model, whole, with what belongs to it, and loses nothing else."""

import errno
import io
import itertools
import os
import pickle
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, AutoTokenizer

from prenorm.pretrained import convert, load, save
from tests.families import tiny

SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]


def tokenizer_of(word, **options):
    """One of 40 tokens, as many as a tiny model has embeddings."""
    tokens = [*SPECIAL, word, *(f"w{number}" for number in range(34))]
    return transformers.BertTokenizer({token: i for i, token in enumerate(tokens)}, **options)


def checkpoint(folder, word="old", family="Bert", **options):
    tiny(family).save_pretrained(folder)
    tokenizer_of(word, **options).save_pretrained(folder)
    return folder


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def vocabulary(folder):
    return AutoTokenizer.from_pretrained(folder).get_vocab()


def assert_holds(folder, module):
    torch.testing.assert_close(load(folder).state_dict(), module.state_dict(), rtol=0, atol=0)


def assert_refused(module, folder, cause, **options):
    before = contents(folder)
    with pytest.raises(ValueError, match=cause):
        save(module, folder, **options)
    assert contents(folder) == before


def with_token(folder, *words):
    module, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(words))
    module.shell.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return module, tokenizer


@pytest.fixture
def source(tmp_path):
    return checkpoint(tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def sentence_model(source, tmp_path):
    steps = [
        modules.Transformer(str(source), max_seq_length=6),
        modules.Pooling(16, "cls"),
        modules.Dense(16, 5),
        modules.Normalize(),
    ]
    SentenceTransformer(modules=steps).save(str(tmp_path / "sentence"), create_model_card=False)
    return tmp_path / "sentence"


def test_the_tokenizer_goes_along_and_overwrites_none(source, out, tmp_path):
    module = load(source)
    tokenizer_of("new").save_pretrained(tmp_path / "own")
    for _ in range(2):
        for folder, word in ((out, "old"), (tmp_path / "own", "new")):
            save(module, folder)
            assert word in vocabulary(folder)


def test_a_converted_model_may_replace_its_own_checkpoint_and_no_later_one(source):
    module = convert(AutoModel.from_pretrained(source))
    save(module, source)
    assert "old" in vocabulary(source)
    assert_refused(module, checkpoint(source, "other"), "another checkpoint")


def test_the_tokenizer_is_the_one_that_was_there_at_the_load(source, out):
    module = load(source)
    checkpoint(source, "other")
    save(module, out)
    assert "old" in vocabulary(out)
    assert_refused(module, source, "another checkpoint")


@pytest.mark.parametrize(
    "other",
    [
        {"word": "other"},
        {"word": "other", "family": "DistilBert"},
        {"do_lower_case": False},
        {"model_max_length": 7},
    ],
    ids=str,
)
@pytest.mark.parametrize("read", [load, lambda folder: convert(AutoModel.from_pretrained(folder))])
def test_a_model_never_gets_the_tokenizer_of_another(read, other, source, out, tmp_path):
    save(load(source), out)
    second = read(checkpoint(tmp_path / "second", **other))
    assert_refused(second, out, "another checkpoint, whose tokenizer")
    (out / "added_tokens.json").write_text('{"stale": 40}')
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "second")
    save(second, out, tokenizer=tokenizer)
    assert vocabulary(out) == tokenizer.get_vocab()
    assert_holds(out, second)


def test_a_model_of_unknown_origin_gets_no_tokenizer_of_another(source):
    assert_refused(convert(tiny("Bert")), source, "another checkpoint")


@pytest.mark.parametrize("read", [load, lambda folder: convert(AutoModel.from_pretrained(folder))])
def test_a_script_that_saves_the_tokenizer_too_can_run_again(read, source, out):
    for _ in range(2):
        module = read(source)
        save(module, out)
        AutoTokenizer.from_pretrained(source).save_pretrained(out)
        with open(out / "tokenizer_config.json", "a") as file:
            file.write("\n")
    assert_holds(out, module)


def test_a_model_never_gets_the_processor_of_another(source, out, tmp_path):
    for name, side in (("small", 12), ("large", 24)):
        tiny("ViT").save_pretrained(tmp_path / name)
        processor = transformers.ViTImageProcessorPil(size={"height": side, "width": side})
        processor.save_pretrained(tmp_path / name)
    save(load(tmp_path / "small"), out)
    with open(out / "preprocessor_config.json", "a") as file:
        file.write("\n")
    save(load(tmp_path / "small"), out)
    assert_refused(load(source), out, "whose processor")
    assert_refused(load(tmp_path / "large"), out, "whose processor")
    save(load(tmp_path / "large"), out, tokenizer=processor)
    assert transformers.AutoProcessor.from_pretrained(out).size["height"] == 24


def test_a_folder_with_an_adapter_or_a_configuration_of_the_users_is_refused(source, out):
    out.mkdir()
    (out / "config.json").write_text('{"learning_rate": 0.1}')
    assert_refused(load(source), out, "not a model's")
    (out / "config.json").rename(out / "adapter_config.json")
    assert_refused(load(source), out, "holds an adapter")


def test_sentence_transformers_gives_the_same_vectors(sentence_model, source, out):
    texts = ["old w1", " ".join(f"w{number}" for number in range(20))]
    expected = SentenceTransformer(str(sentence_model)).encode(texts)
    module = load(sentence_model)
    save(module, sentence_model)
    assert (SentenceTransformer(str(sentence_model)).encode(texts) == expected).all()
    shutil.rmtree(sentence_model)
    save(pickle.loads(pickle.dumps(module)), out)
    assert (SentenceTransformer(str(out)).encode(texts) == expected).all()
    assert expected.shape == (2, 5)
    given = {"tokenizer": tokenizer_of("old")}
    assert_refused(load(source), out, "whose pooling", **given)


def test_a_module_pickled_without_its_files_finds_them_at_its_origin(sentence_model, out):
    module = load(sentence_model)
    del module.files, module.stamps
    save(module, out)
    assert SentenceTransformer(str(out)).encode("old").shape == (5,)
    shutil.rmtree(sentence_model)
    with pytest.warns(UserWarning, match="out of reach"):
        save(module, out)
    assert_holds(out, module)


def bpe_codes(folder):
    (folder / "vocab.txt").write_text("ab 1\nc@@ 1\na@@ 1\nb 1\nc 1\n")
    (folder / "bpe.codes").write_text("a b</w> 1\n")
    return "PhobertTokenizer"


def spiece_model(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["ab cab abc c"] * 9),
        model_writer=model,
        vocab_size=8,
        minloglevel=2,
    )
    (folder / "spiece.model").write_bytes(model.getvalue())
    return "BertGenerationTokenizer"


@pytest.mark.parametrize("write", [bpe_codes, spiece_model])
def test_other_tokenizers_give_the_same_ids(write, out, tmp_path):
    tiny("Roberta").save_pretrained(source := tmp_path / "source")
    (source / "tokenizer_config.json").write_text(f'{{"tokenizer_class": "{write(source)}"}}')
    save(load(source), out)
    expected, actual = (AutoTokenizer.from_pretrained(each)("ab cab c") for each in (source, out))
    assert len(set(expected["input_ids"])) > 2
    assert actual == expected


def test_resized_embeddings_are_saved_with_the_users_tokenizer_or_none(source, out, tmp_path):
    module, tokenizer = with_token(source, "added")
    with pytest.warns(UserWarning, match="no tokenizer is saved"):
        save(module, out)
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"]
    tokenizer.save_pretrained(out)
    tokenizer.save_pretrained(tmp_path / "first")
    save(module, out)
    save(module, tmp_path / "first")
    assert_refused(module, source, "40 tokens, and the model has embeddings for 41")
    save(module, source, tokenizer=tokenizer)
    for folder in (out, tmp_path / "first", source):
        assert vocabulary(folder)["added"] == 40
        assert_holds(folder, module)
    module.shell.resize_token_embeddings(42, mean_resizing=False)
    assert_refused(module, out, "41 tokens, and the model has embeddings for 42")


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert", "ModernBert"])
def test_a_resized_language_model_is_saved(family, out):
    module = convert(tiny(family, "ForMaskedLM"))
    module.shell.resize_token_embeddings(48, mean_resizing=False)
    save(module, out, tokenizer=tokenizer_of("spare rows"))
    assert_holds(out, module)


def test_a_tokenizer_with_more_tokens_than_embeddings_is_refused(source, out):
    _, tokenizer = with_token(source, "added")
    tokenizer.save_pretrained(out)
    assert_refused(load(source), out, "41 tokens")
    assert_refused(load(source), out, "resize_token_embeddings", tokenizer=tokenizer)
    with pytest.raises(TypeError, match="got str"):
        save(load(source), out, tokenizer="name")


def test_a_full_disk_leaves_the_folder_as_it_was(source, out, monkeypatch):
    def fill(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    module, before = load(source, num_labels=3), contents(source)
    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", fill)
    for folder in (source, out / "nested"):
        with pytest.raises(OSError, match="No space"):
            save(module, folder)
    assert contents(source) == before
    assert not out.exists()


def test_an_interruption_at_any_move_leaves_the_folder_as_it_was(source, monkeypatch):
    module, before, replace = load(source, num_labels=3), contents(source), Path.replace

    def interrupted(path, target):
        replace(path, target)
        # A process that died here would leave no checkpoint, or a whole one.
        files = {name: value for name, value in contents(source).items() if len(name.parts) == 1}
        if (source / "config.json").exists():
            assert before.items() <= files.items() or "new" in vocabulary(source)
        if next(moves) == last:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    for last in range(2 * len(before)):  # noqa: B007
        moves = itertools.count()
        with pytest.raises(KeyboardInterrupt):
            save(module, source, tokenizer=tokenizer_of("new"))
        assert contents(source) == before


@pytest.mark.parametrize("spelling", ["path", "link", "current"])
def test_old_weights_go_and_other_files_stay(spelling, out, tmp_path, monkeypatch):
    model = tiny("Bert")
    model.save_pretrained(out, max_shard_size="4KB")
    torch.save(model.state_dict(), out / "pytorch_model.bin")
    (out / "runs").mkdir()
    own = ["notes.txt", "runs/model.safetensors", "optimizer.bin", "dict.txt"]
    for name in own:
        (out / name).write_text(name)
    (tmp_path / "link").symlink_to(out)
    monkeypatch.chdir(out)
    folder = {"path": out, "link": tmp_path / "link", "current": "."}[spelling]
    module = load(folder, num_labels=3)
    save(module, folder)
    assert set(map(str, contents(out))) == {*own, "runs", "config.json", "model.safetensors"}
    assert [Path(name).read_text() for name in own] == own
    assert (tmp_path / "link").is_symlink()
    assert_holds(out, module)


def test_files_that_are_links_are_replaced_and_not_written_through(source, out):
    """As in the hub's cache, where checkpoints share their files."""
    out.mkdir()
    for file in source.iterdir():
        (out / file.name).symlink_to(file)
    module, before = load(out, num_labels=3), contents(source)
    save(module, out, tokenizer=tokenizer_of("new"))
    assert contents(source) == before
    assert_holds(out, module)


def test_the_shell_saves_the_whole_model(out):
    module = pickle.loads(pickle.dumps(convert(tiny("Bert"))))
    module.shell.save_pretrained(out)
    assert_holds(out, module)
