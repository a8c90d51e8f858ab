"""Every example in the manual is checked as text, and then run unless `EXCUSES` says why not."""

import ast
import gc
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import takewhile

import pytest
from google.protobuf import json_format
from PIL import Image, ImageDraw

from lockstep.cli.main import build_parser, main
from lockstep.options.args import ServerArgs
from lockstep.options.config_file import read_config
from lockstep.options.flags import flags_of
from lockstep.options.tenants_file import TenantsFile
from lockstep.protos import inference_pb2
from tests.support.cluster.clusters import PATIENCE_S, Served
from tests.support.manual import CHECKOUT, PAGES, examples

EXAMPLES = [example for page in PAGES for example in examples(page)]

# Only what is known to stay in its folder and on loopback is run. Anything else needs an excuse.
RUNNABLE = {
    "sh": r"(lockstep|scripts/run|printf|npm install) |(curl|grpcurl) .*127\.0\.0\.1",
    "python": "",
    "js": "",
}
STARTS_A_SERVER = "the README's server, or the first of its page, stands for it"
EXCUSES = {
    "it is output, or data that its check reads": r"^(text|json|yaml):",
    "it names the reader's own model or host": r"\bMODEL(_[AB])?\b|\bmy[/-]|llm\.example|\"sql\"",
    "it needs a GPU or a large model": r"meta-llama/|Qwen/",
    "it needs a Ray or a cloud of the reader's": r"^sh:(ray|docker|kubectl) |--address|ray\.data",
    "it is for another host": r"http://10\.",
    "it changes the machine or the shell": (
        r"^sh:\(?(sudo|useradd|install|umask|cp|systemctl|export|source|pip|python3 -m venv) "
    ),
    "it measures, or is a long check": r"^sh:(\w+=\S+ )*(scripts/(?!run)|lockstep bench|llama-)",
    "it writes to the checkout": r"^sh:python -m tests\.",
    STARTS_A_SERVER: r"^sh:lockstep serve",
}
# On these pages, the first server that can run is started, for the examples that follow it.
WITH_OWN_SERVER = ("docs/deployments.md", "docs/images.md", "docs/monitoring.md", "docs/pooling.md")
# An example that has the first text must print the second.
ANSWERS = {
    "capital of France": "Paris",
    "warm in Rome": "weather Sunny",
    "photo.jpg": " red",
    'ParquetDataset("names")': "part-00002-of-00003.parquet",
    "deploy --served-model-name chat": "chat: edition 4",
    "api/v0/actors": "default/g0/rank0",
}
TOOLS = {"sh:grpcurl": "grpcurl", "sh:npm": "npm", "js:": "npm"}


def excuse(example):
    text = f"{example.language}:{example.text}"
    return next((why for why, pattern in EXCUSES.items() if re.search(pattern, text)), None)


def is_runnable(example):
    return example.language in RUNNABLE and re.match(RUNNABLE[example.language], example.text)


def has_its_tool(example):
    text = f"{example.language}:{example.text}"
    return all(shutil.which(tool) for start, tool in TOOLS.items() if text.startswith(start))


def test_every_example_is_run_or_excused():
    assert not [str(one) for one in EXAMPLES if not excuse(one) and not is_runnable(one)]


def test_every_excuse_is_in_use():
    assert set(EXCUSES) <= set(map(excuse, EXAMPLES))


def test_every_answer_is_asked_for():
    assert all(any(text in one.text and not excuse(one) for one in EXAMPLES) for text in ANSWERS)


def lockstep_commands(words):
    """The arguments of each `lockstep` in a command line, even one that another program runs."""
    for index, word in enumerate(words):
        is_program = index == 0 or words[index - 1] == "--" or words[0] == "taskset"
        if word in ("lockstep", "scripts/run") and is_program:
            yield list(takewhile(lambda word: word not in ("&", "&&", "|"), words[index + 1 :]))
        elif word.startswith("lockstep "):
            yield from lockstep_commands(shlex.split(word))


def check_shell(example, folder):
    subprocess.run(["bash", "-n", "-c", example.text], check=True)
    words = example.words
    for arguments in lockstep_commands(words):
        ServerArgs(**flags_of(build_parser().parse_args(arguments), ServerArgs))
    for word in words:
        assert not word.startswith(("scripts/", "configs/", "tests/")) or (CHECKOUT / word).exists()
    if words[0].startswith("scripts/") and words[0] != "scripts/run":
        script = (CHECKOUT / words[0]).read_text()
        assert all(word in script for word in words if word.startswith("--"))
    if words[0] in ("curl", "grpcurl") and "-d" in words:
        body = json.loads(words[words.index("-d") + 1])
        if words[0] == "grpcurl":
            method = words[-1].rpartition("/")[2]
            json_format.ParseDict(body, getattr(inference_pb2, f"{method}Request")())


def check_python(example, folder):
    tree = ast.parse(example.text)
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), str(example), "exec"), {})


def check_json(example, folder):
    if "custom_id" in (value := json.loads(example.text)):
        (folder / "rows.jsonl").write_text(json.dumps(value))
        assert main(["batch", "-i", str(folder / "rows.jsonl"), "--dry-run"]) == 0


def check_yaml(example, folder):
    (path := folder / "example.yaml").write_text(example.text)
    if example.text.startswith("tenants:\n"):
        assert TenantsFile(path).read().tenants
    else:
        ServerArgs(**read_config(path, ServerArgs))


def check_javascript(example, folder):
    if not shutil.which("node"):
        pytest.skip("needs Node.js")
    subprocess.run(["node", "--check"], input=example.text, text=True, check=True)


CHECKS = {
    "sh": check_shell,
    "python": check_python,
    "json": check_json,
    "yaml": check_yaml,
    "js": check_javascript,
}


@pytest.mark.parametrize("example", [one for one in EXAMPLES if one.language != "text"], ids=str)
def test_an_example_is_well_formed(example, tmp_path):
    CHECKS[example.language](example, tmp_path)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (command,) = (one for one in examples("README.md") if one.text.startswith("lockstep serve"))
    with Served(tmp_path_factory.mktemp("manual"), *command.words[2:]) as served:
        served.wait_ready()
        yield served


def aimed_at(server, example):
    """The example's text, with the server's free ports in place of the default ones."""
    text = example.text.replace("127.0.0.1:8000", server.http_url.removeprefix("http://"))
    text = text.replace("127.0.0.1:50051", server.grpc_address)
    if example.language != "sh":
        return text
    if dashboard := re.search(r"dashboard is at http://(\S+), .* is in (\S+)", server.log()):
        text = text.replace("127.0.0.1:8265", dashboard[1])
        text = text.replace("/tmp/lockstep-ID/token", dashboard[2])
    controls = r"^lockstep (status|scale|deploy|undeploy|stop)"
    text = re.sub(controls, rf"\g<0> --url {server.http_url}", text)
    if "--model" not in text:
        port = server.grpc_address.rpartition(":")[2]
        text = re.sub(r"^lockstep (generate|chat)", rf"\g<0> --grpc-port {port}", text)
    text = re.sub(r"^curl", "curl --fail", text)
    return re.sub(r"^(lockstep|scripts/run)", f"{shlex.quote(sys.executable)} -m lockstep", text)


def run(example, text):
    if example.language == "python":
        exec(compile(text, str(example), "exec"), {"__name__": "__main__"})
        gc.collect()  # an `LLM` that the example left open
    else:
        program = ["bash", "-o", "pipefail", "-c"] if example.language == "sh" else ["node", "-e"]
        subprocess.run([*program, text], input=b"Hello\n", timeout=PATIENCE_S, check=True)


def own_server(page):
    """The command that starts the page's own server, or None."""
    commands = (one for one in examples(page) if excuse(one) == STARTS_A_SERVER)
    return next(commands) if page in WITH_OWN_SERVER else None


def to_run(page, on_own_server=False):
    command = own_server(page)
    runnable = (one for one in examples(page) if not excuse(one) and is_runnable(one))
    return [one for one in runnable if bool(command and one.line > command.line) == on_own_server]


@pytest.fixture
def folder(page, tmp_path, monkeypatch):
    """The reader's working folder, with a photo and each file that the page gives by name."""
    (tmp_path / "protos").symlink_to(CHECKOUT / "protos")
    (tmp_path / "package.json").write_text("{}")  # or npm would look for one in the folders above
    photo = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(photo).ellipse((48, 48, 208, 208), "red")
    photo.save(tmp_path / "photo.jpg")
    for example in examples(page):
        if name := re.match(r"# (\w+\.yaml)\n", example.text):
            (tmp_path / name[1]).write_text(example.text)
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    return tmp_path


def run_in_order(chosen, server, capfd):
    assert chosen
    for example in filter(has_its_tool, chosen):
        run(example, aimed_at(server, example))
        printed = capfd.readouterr().out
        assert printed or not re.search(r"print\(|^(grp)?curl|^lockstep chat", example.text), (
            example
        )
        for text, answer in ANSWERS.items():
            assert answer in printed or text not in example.text, (str(example), printed)
    if left_out := [str(one) for one in chosen if not has_its_tool(one)]:
        pytest.skip(f"the others ran, but these need grpcurl or npm: {', '.join(left_out)}")


# The README comes last, since it stops the server.
@pytest.mark.cluster
@pytest.mark.parametrize("page", [page for page in PAGES if to_run(page)])
def test_the_examples_of_a_page_run_in_order(page, server, folder, capfd):
    run_in_order(to_run(page), server, capfd)


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.parametrize("page", WITH_OWN_SERVER)
def test_the_examples_of_a_page_run_on_its_own_server(page, folder, capfd):
    # The dashboard gets a free port, as the doors do.
    arguments = ["0" if word == "8265" else word for word in own_server(page).words[2:]]
    with Served(folder, *arguments) as served:
        served.wait_ready()
        run_in_order(to_run(page, on_own_server=True), served, capfd)
        assert not re.search("WARNING|ERROR|Traceback|no effect", served.log()), served.log()
        served.process.terminate()
        assert served.wait_clean_exit() == 0
