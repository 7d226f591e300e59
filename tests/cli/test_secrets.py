"""A line's secrets are neither stored nor printed, and nothing else is hidden from its study."""

import shlex

import optuna
import pytest
from harness.commands import run, storage_in, write

from optuna_mn._passwords import hide_secrets_in


@pytest.mark.parametrize(
    ("line", "hidden"),
    [
        ("a --hub_token X --lr 1", "a --hub_token *** --lr 1"),
        ("a --api-key=X --password 'a b' -token X", "a --api-key=*** --password *** -token ***"),
        ("env HF_TOKEN=X db.password=123 a", "env HF_TOKEN=*** db.password=*** a"),
        ("sh -c 'a --client-secret X --lr 1'", "sh -c 'a --client-secret *** --lr 1'"),
        ("a s3://me:X@host/b --monitor acc@1", "a s3://me:***@host/b --monitor acc@1"),
        ("a --tokenizer gpt2 --max_tokens 5 --token_file t --key k", None),
        ("a --pad_token pad --eos-token=end --use_auth_token True --max_token 9", None),
        ("a --use_auth_token --lr 1 the token is here --token {t~choice(a,b)}", None),
        ("a --image docker://x:1 --model a --monitor acc@1", None),
    ],
)
def test_what_is_a_secret(line, hidden):
    assert hide_secrets_in(shlex.split(line)) == shlex.split(hidden or line)


def test_a_secret_is_in_neither_the_study_nor_the_output_and_may_change(here, tmp_path):
    write(tmp_path, "train.sh", 'echo "y=$1 I was given $*"; [ $2 != 0 ]')
    line = "--ranks 1 --trials 1 --minimize y -- sh train.sh {x~uniform(0,1)} {trial} "
    line += "--hub_token hf_AbCdEfGhIjKl --api-key=0123abcd --password hunter2 --tokenizer gpt2"

    code, output = run(line, tmp_path)

    assert (code, "--hub_token '***'" in output, "--tokenizer gpt2" in output) == (0, True, True)
    output += (
        here(f"run --dry-run {line}")[1] + here(f"submit --dry-run -- optuna-mn run {line}")[1]
    )
    output += (tmp_path / "optuna-mn.journal").read_text()
    assert [each for each in ("hf_AbC", "0123abcd", "hunter2") if each in output] == []
    assert here(f"run {line.replace('hf_AbC', 'hf_New')}")[0] == 0
    assert here(f"run {line.replace('gpt2', 't5')}")[0] == 2


def test_a_study_that_an_earlier_release_gave_a_token_goes_on_and_loses_it(here, tmp_path):
    line = "--ranks 1 --trials 1 --minimize y -- echo y={x~int(0,9)} --hub_token hf_Old"
    assert run(line, tmp_path)[0] == 0
    study = optuna.load_study(study_name="echo", storage=storage_in(tmp_path))
    old = {"goals": "--minimize y", "command": "echo 'y={x~int(...)}' --hub_token hf_Old"}
    study._storage.set_study_system_attr(study._study_id, "optuna_mn:command", old)

    assert here(f"run {line}")[0] == 0
    assert "hf_Old" not in str(study._storage.get_study_system_attrs(study._study_id))


@pytest.mark.parametrize("form", ["{}", "'{}'"], ids=["arguments", "one argument"])
def test_what_only_looks_like_a_password_still_tells_two_lines_apart(form, here, tmp_path):
    rest = form.format("--image docker://x:1 --model a --monitor acc@1")
    line = f"--ranks 1 --trials 1 --minimize y -- echo y={{x~int(0,9)}} {rest}"
    assert run(line, tmp_path)[0] == 0

    code, output = here(f"run {line.replace('--model a', '--model b')}")

    assert (code, "was made for another command" in output) == (2, True), output
    assert here(f"run {line}")[0] == 0
